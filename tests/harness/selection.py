"""Which tests run on which back end without --exhaustive, and in what order."""

from collections import defaultdict

import torch

from harness.backends import CPU_BACKENDS, SIMULATOR, Backend

_AVX512 = {"cpu-avx512", "cpu-avx512_bf16", "cpu-amx"}  # These differ only in bfloat16 and in integers.


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _backend(item):
    return next((value for value in _parameters(item).values() if isinstance(value, Backend)), None)


def case_of(item):
    """What the runs of one case on different back ends have in common."""
    return item.function, *(id(value) for value in _parameters(item).values() if not isinstance(value, Backend))


def by_case(items):
    """The runs of each case come together, so that they can share their reference results."""
    runs = defaultdict(list)
    for item in items:
        runs[case_of(item)].append(item)
    return [item for case in runs.values() for item in case]


def _repeats_another(item, backend):
    """Whether an instruction set would run the kernels of one that comes before it."""
    if backend not in CPU_BACKENDS[1:] or "integer" in item.path.name:
        return False
    if backend.name == "cpu-avx2_no_vnni":  # It differs from avx2 only in how it reads integer caches.
        return True
    alike = {backend.name, CPU_BACKENDS[0].name} <= _AVX512 and "8bit" not in item.path.name
    draws_dtypes = item.path.name == "test_properties.py" and "dtype" not in _parameters(item)
    return alike and (draws_dtypes or _parameters(item).get("dtype") in (torch.float32, torch.float16))


def _too_costly(item, backend):
    if item.get_closest_marker("exhaustive"):
        return True
    if item.get_closest_marker("large") and backend in (SIMULATOR, *CPU_BACKENDS[1:]):
        return True
    return backend is SIMULATOR and item.get_closest_marker("not_simulated") is not None


def _takes_turns(item, backend):
    """Whether each case of a test runs in just one of its dtypes."""
    if "dtype" not in _parameters(item):
        return False
    if backend is CPU_BACKENDS[0]:
        return item.get_closest_marker("large") or not item.get_closest_marker("dtypes_differ")
    return backend in (SIMULATOR, *CPU_BACKENDS)


def _for_a_gpu(items):
    return [item for item in items if not item.get_closest_marker("extra_kernel")]


def _in_bfloat16(items):
    return [item for item in items if _parameters(item)["dtype"] is torch.bfloat16]


def _simulated(cases):
    """Each case's choice of dtypes. Tests that keep to bfloat16 share their kernels, and a compile costs most."""
    first = cases[0][0]
    # A head size has kernels of its own in any case, and so has what only Metal is tested for.
    varied = first.get_closest_marker("dtypes_differ") or {"dim", "metal"} & _parameters(first).keys()
    shares = not varied and any(_in_bfloat16(_for_a_gpu(case)) for case in cases)
    return [(shares and _in_bfloat16(case)) or dtypes for case in cases if (dtypes := _for_a_gpu(case))]


def _digit_sum(number, base):
    return number and number % base + _digit_sum(number // base, base)


def _in_turns(cases):
    if len(cases) == 1:
        return cases[0]
    # By the index alone, a parameter with as many values would always meet the same dtypes.
    return [case[_digit_sum(index, len(case)) % len(case) if case[1:] else 0] for index, case in enumerate(cases)]


def affordable(items):
    chosen, tests = [], defaultdict(lambda: defaultdict(list))
    for item in items:
        backend = _backend(item)
        if _too_costly(item, backend):
            continue
        if _takes_turns(item, backend):
            case = repr([value for name, value in _parameters(item).items() if name != "dtype"])
            tests[item.function, backend][case].append(item)
        else:
            chosen += [item] if backend in (None, *CPU_BACKENDS) else _for_a_gpu([item])
    for (_, backend), by_name in tests.items():
        cases = list(by_name.values())
        chosen += _in_turns(_simulated(cases) if backend is SIMULATOR else cases)
    return {item for item in chosen if not _repeats_another(item, _backend(item))}
