"""vLLM's CPU platform without its compiled operations, which lets the CUDA wheel run where there is no GPU.

The model runner is the one that GPUs use.
"""

import multiprocessing
import os

import torch
from vllm.platforms.cpu import CpuPlatform


class WithoutKernels(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        if not hasattr(torch.ops._C, "init_cpu_memory_env"):  # The worker calls it to choose a NUMA node.
            cls._library = torch.library.Library("_C", "FRAGMENT")
            cls._library.define("init_cpu_memory_env(int[] nodes) -> ()")
            cls._library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")

    @classmethod
    def register_triton_kernel_overrides(cls):
        super().register_triton_kernel_overrides()
        # In n-gram speculation, Triton's interpreter makes a mask that is not boolean, and then refuses it.
        from triton.runtime import interpreter

        load = interpreter.InterpreterBuilder.create_masked_load

        def load_with_boolean_mask(self, pointers, mask, *arguments, **keywords):
            mask = interpreter.TensorHandle(mask.data.astype(bool), interpreter.tl.int1)
            return load(self, pointers, mask, *arguments, **keywords)

        interpreter.InterpreterBuilder.create_masked_load = load_with_boolean_mask

    @classmethod
    def check_and_update_config(cls, config):
        """Keeps chunked prefill and prefix caching, which vLLM takes from MLA on most CPUs."""
        scheduler, cache = config.scheduler_config, config.cache_config
        kept = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        super().check_and_update_config(config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = kept
        if multiprocessing.parent_process():  # A server spawns its engine. That forks the ranks, to save their imports.
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
