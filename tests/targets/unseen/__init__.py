"""Public bug reports that were rebuilt without a look at the generators or a run of the fuzzer.

Each kernel keeps its report's trigger. Where that depends on the GPU, it has an H100's figures
unless the report is about another. A memory fault of a compiled kernel is modelled by an abort.
"""

from dataclasses import dataclass

from targets.catalogue import Entry


@dataclass(frozen=True)
class Unseen(Entry):
    # What decides the trigger stood in C++, assembly or the driver. The model spells it out in
    # Python, so a fair score does not read the model's source.
    compiled: bool = False
    threshold: bool = False  # it shows only on one side of a bound on a size
    # The verdict passes the report's own case, so it is a miss whatever else the fuzzer finds.
    within_the_bound: bool = False


COMPILED, THRESHOLD = {"compiled": True}, {"threshold": True}
BOTH, NEITHER = COMPILED | THRESHOLD, {}
SUBTLE = BOTH | {"within_the_bound": True}

_MODULES = {
    "sampling": [
        ("top_k_top_p", "skips_a_turn_of_its_histograms", 12, "flashinfer#2325", BOTH),
        ("top_k_top_p", "takes_top_ks_survivors_for_all", 5, "mlx-lm#388", NEITHER),
        ("sample", "hashes_ranks_if_any_row_filters", 15, "sglang#35697", NEITHER),
        ("speculative_sample", "redraws_from_the_first_step", 8, "flashinfer#425", COMPILED),
    ],
    "indexing": [
        ("window_top_k", "ranks_its_whole_last_vector", 9, "flashinfer#2308", COMPILED),
        ("window_top_k", "takes_the_width_for_the_stride", 8, "vllm#42169", COMPILED),
        ("paged_mqa_logits", "counts_its_queries_backwards", 9, "aiter#4290", NEITHER),
    ],
    "routing": [
        ("moe_gate", "has_one_tile_with_other_weights", 17, "vLLM-metax#270", COMPILED),
        ("moe_gate", "returns_logits_unless_it_renormalises", 17, "sglang#35160", NEITHER),
        ("moe_gate", "has_one_expert_for_each_thread", 11, "kekzl/imp#2056", BOTH),
        ("grouped_moe_gate", "counts_groups_for_experts", 15, "flashinfer#5165", NEITHER),
    ],
    "gemm": [
        ("w8a8_gemm", "takes_an_even_k_for_whole_tiles", 11, "pytorch/ao#1751", NEITHER),
        ("block_gemm", "loads_scales_without_a_mask", 11, "pytorch/ao#4793", NEITHER),
        ("block_gemm", "never_applies_its_last_scale", 11, "FBGEMM#6159", NEITHER),
        ("mxfp4_gemm", "fails_on_few_rows", 15, "rocm-libraries#11774", BOTH),
    ],
    "attention": [
        ("paged_attention", "keeps_stale_pages_of_values", 17, "flashinfer#3022", COMPILED),
        ("paged_attention", "merges_splits_into_other_heads", 11, "flashinfer#1614", BOTH),
        ("paged_attention", "reduces_one_warp_of_partitions", 11, "ROCm/vllm#25", BOTH),
        ("mla_decode", "writes_one_split_to_a_null_pointer", 15, "aiter#2983", BOTH),
        ("cache_write", "aligns_only_its_loads", 8, "vllm#45466", COMPILED),
    ],
    "experts": [
        ("moe_experts", "cuts_the_last_chunks_buffer_short", 15, "sglang#3679", THRESHOLD),
        ("moe_experts", "wraps_a_permuted_rows_offset", 7, "TensorRT-LLM#15887", BOTH),
        ("moe_align", "asks_for_too_much_shared_memory", 15, "vllm#12239", BOTH),
    ],
    "layers": [
        ("quantize", "reduces_within_one_subgroup", 11, "vllm-xpu-kernels#521", BOTH),
        ("rms_norm", "misaligns_its_shared_row", 8, "flashinfer#634", COMPILED),
        ("act_and_mul", "needs_a_power_of_two_of_threads", 11, "vllm-xpu-kernels#464", COMPILED),
        ("rope", "finds_its_sines_by_the_padded_width", 8, "vllm-ascend#12963", NEITHER),
    ],
    "states": [
        ("causal_conv", "reads_past_its_last_thread", 11, "vllm#9838", BOTH),
        ("gated_delta", "outgrows_the_grids_second_axis", 15, "flash-linear-attention#1077", BOTH),
        ("gated_delta", "decays_to_each_threads_last_column", 11, "flashinfer#4311", SUBTLE),
    ],
}
UNSEEN = [
    Unseen(op, f"unseen.{module}:{name}", kind, model, **marks)
    for module, entries in _MODULES.items()
    for op, name, kind, model, marks in entries
]
