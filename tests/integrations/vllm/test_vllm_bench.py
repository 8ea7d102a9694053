"""The benchmark's whole jobs, at a tiny size."""

from bench import vllm_jobs
from bench.vllm_jobs import Job, Size
from harness.vllm import call
from harness.vllm.processes import ON_GPU, needs_vllm, process

pytestmark = needs_vllm

TINY = Size(
    {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 512},
    {"dtype": "bfloat16", "max_model_len": 128, "max_num_seqs": 4, "kv_cache_memory_bytes": 8 << 20}
    | {"gpu_memory_utilization": 0.01, "compilation_config": {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": 0}},
    warm_ups=[],
    jobs=[Job("short", 2, 0, 8, 2, precision="8bit"), Job("long", 2, 64, 8, 2)],
    peer=None if ON_GPU else "FOVEAL",
)


def test_a_back_end_that_forgets_keys_is_found_out():
    ours, theirs = process(), process()
    ours.submit(call, "engine.forget_keys_before", 16).result()
    outcome = vllm_jobs.run("cuda", TINY, iter([ours, theirs]).__next__)
    short, long = outcome.summary.splitlines()
    assert "short, 8bit" in short
    assert "ratio" in short
    assert "WRONG" in long
    assert outcome.failed
