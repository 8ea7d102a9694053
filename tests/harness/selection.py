"""Which tests run on which back end without --exhaustive, and in what order."""

from collections import defaultdict

from harness.backends import CPU_BACKENDS, SIMULATOR, Backend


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
    """avx2_no_vnni differs from avx2 only in how it reads integer caches."""
    return backend in CPU_BACKENDS and backend.name == "cpu-avx2_no_vnni" and "integer" not in item.path.name


def _too_costly(item, backend):
    if item.get_closest_marker("large") and backend in (SIMULATOR, *CPU_BACKENDS[1:]):
        return True
    if item.get_closest_marker("not_simulated") and backend is SIMULATOR:
        return True
    return backend not in (None, *CPU_BACKENDS) and item.get_closest_marker("extra_kernel") is not None


def _takes_turns(item, backend):
    """Whether each case of a test runs in just one of its dtypes."""
    if "dtype" not in _parameters(item):
        return False
    return backend in (SIMULATOR, *CPU_BACKENDS[1:]) or (backend in CPU_BACKENDS and item.get_closest_marker("large"))


def _digit_sum(number, base):
    return number and number % base + _digit_sum(number // base, base)


def affordable(items):
    chosen, tests = set(), defaultdict(lambda: defaultdict(list))
    for item in items:
        backend = _backend(item)
        if _too_costly(item, backend) or _repeats_another(item, backend):
            continue
        if _takes_turns(item, backend):
            case = repr([value for name, value in _parameters(item).items() if name != "dtype"])
            tests[item.function, backend][case].append(item)
        else:
            chosen.add(item)
    for cases in tests.values():
        for index, dtypes in enumerate(cases.values()):
            if len(cases) == 1 or len(dtypes) == 1:
                chosen.update(dtypes)
            else:  # By the index alone, a parameter with as many values would always meet the same dtypes.
                chosen.add(dtypes[_digit_sum(index, len(dtypes)) % len(dtypes)])
    return chosen
