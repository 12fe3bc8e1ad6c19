"""The faulty kernels that the score is taken on. docs/score.md says how they were chosen."""

import importlib
from dataclasses import dataclass

KINDS = {
    1: "Ties at the boundary",
    2: "Candidate buffer overflow",
    3: "Infinities and sentinel collisions",
    4: "NaN rows",
    5: "Threshold search and mass rounding",
    6: "RNG endpoints and seeds",
    7: "32-bit offset overflow",
    8: "Strides, layout and alignment",
    9: "Window and causal bounds",
    10: "Empty, short and negative lengths",
    11: "Tile tails, split-K and scale indexing",
    12: "Stale workspace or cached state",
    13: "Graph replay",
    14: "Races and nondeterminism",
    15: "Batch dependence and dispatch cliffs",
    16: "Precision and number formats",
    17: "Untested flags and specialisations",
    18: "Invalid or missing tuned config",
}
# Why only a GPU can show a fault.
GRAPH, RACE, DRAWS, SIZE = "graph replay", "a real race", "a rare draw", "gigabytes of data"


@dataclass(frozen=True)
class Entry:
    op: str
    name: str  # module:function, under `targets`
    kind: int
    model: str = ""  # the report or release that it is written after
    needs_gpu: str = ""


_ENTRIES = {
    "top_k_top_p": [
        ("masks:drops_ties", 1, "vLLM 0.17.0"),
        ("reported.masking:skips_a_row_whose_pivot_is_its_maximum", 1, "vLLM 0.17.0"),
        ("reported.masking:bisects_from_minus_infinity", 3, "flashinfer#1049"),
        ("masks:bisects_18_times", 5, "vLLM 0.33.0"),
        ("masks:cuts_at_p_of_one", 5),
        ("reported.masking:wraps_a_row_offset", 7, "vllm#46560"),
        ("reported.masking:wraps_an_unsigned_packed_offset", 7, "flashinfer#2937", SIZE),
        ("masks:ignores_the_row_stride", 8, "vllm#42684"),
        ("reported.masking:loads_misaligned_vectors", 8, "tokenspeed#683"),
        ("masks:splits_ties_by_batch_size", 15, "vllm#50979"),
        ("masks:gives_up_in_large_batches", 15, "vLLM 0.35.0"),
    ],
    "sample": [
        ("reported.sampling:leaves_the_fallback_unset", 4, "flashinfer#2456"),
        ("reported.sampling:lets_a_hash_reach_one", 6, "sglang#33423", DRAWS),
        ("reported.sampling:falls_back_to_the_last_token", 6, "sglang#22643", DRAWS),
        ("reported.sampling:starves_the_tail_with_fp32_noise", 6, "vllm#43150", DRAWS),
        ("samplers:reads_only_the_first_seed", 6, "flashinfer#4861"),
        ("samplers:noise_repeats_every_256_rows", 6),
        ("reported.sampling:reuses_reduction_storage", 14, "flashinfer#3624", DRAWS),
        ("samplers:filters_before_the_temperature", 17),
    ],
    "speculative_sample": [
        ("reported.sampling:takes_token_zero_for_none", 3),
        ("chains:reuses_one_uniform", 6),
        ("reported.sampling:redraws_a_padding_lane", 11),
        ("reported.sampling:guards_the_ratio_with_a_millionth", 16),
    ],
    "window_top_k": [
        ("selections:overflows_its_tie_buffer", 1, "sglang#30645"),
        ("reported.windows:loses_winners_behind_a_plateau", 1, "TensorRT-LLM#17550"),
        ("selections:overflows_its_candidate_buffer", 2, "sglang#36807"),
        ("reported.windows:overflows_16384_candidates", 2, "flashinfer#2605"),
        ("reported.windows:overflows_from_33_long_rows", 2, "vllm#51782"),
        ("selections:pads_lanes_with_the_lowest_float", 3, "sglang#38829"),
        ("reported.windows:bins_low_scores_with_the_padding", 3, "cudnn-frontend#446"),
        ("reported.windows:bins_nan_above_infinity", 4, "vllm#49896"),
        ("selections:stops_its_search_unconverged", 5, "vllm#27568"),
        ("selections:repeats_an_index", 5, "flashinfer#4813"),
        ("selections:ignores_the_start_of_long_rows", 9, "aiter#2901"),
        ("reported.windows:waits_for_blocks_that_left", 10, "vllm#51593"),
        ("reported.windows:underflows_a_blocks_share", 10, "flashinfer#2592"),
        ("reported.windows:pads_its_workspace_only_once", 12),
        ("reported.windows:frees_the_scratch_of_long_rows", 13, "TensorRT-LLM#14297", GRAPH),
        ("reported.windows:gives_tied_slots_to_the_first_block", 14, "", RACE),
    ],
    "mqa_logits": [
        ("logits:skips_an_unaligned_first_key", 9),
        ("reported.scoring:shifts_uncleaned_rows_to_their_start", 9),
        ("reported.scoring:sign_extends_when_it_converts", 16, "aiter#5452"),
        ("logits:flushes_subnormal_codes", 16),
        ("logits:swizzles_as_for_size_128", 17, "DeepGEMM#433"),
    ],
    "paged_mqa_logits": [
        ("reported.scoring:wraps_the_outputs_byte_offset", 7, "aiter#4244", SIZE),
        ("reported.scoring:wraps_a_blocks_offset", 7, "aiter#4427"),
        ("pages:takes_one_token_per_page", 8, "aiter#5591"),
        ("reported.scoring:prefetches_the_block_after_the_context", 9),
        ("reported.scoring:idle_units_read_past_the_lengths", 10, "DeepGEMM#344"),
        ("reported.scoring:searches_past_32_empty_contexts", 10, "DeepGEMM#353"),
        ("reported.scoring:spills_a_chunk_into_the_next_row", 11, "aiter#2866"),
        ("pages:reads_a_shuffled_cache_flat", 17, "vllm#52109"),
    ],
    "indexer": [
        ("reported.scoring:selects_from_rows_with_a_clean_tail", 9, "sglang#12582"),
        ("reported.scoring:selects_on_another_stream", 14, "", RACE),
        ("indexers:selects_on_bfloat16_logits", 16),
        ("reported.scoring:gives_a_short_last_chunk_the_wrong_starts", 17),
    ],
    "moe_gate": [
        ("routers:unstable_top_k", 1, "vllm#55514"),
        ("routers:marks_taken_with_minus_infinity", 3),
        ("routers:nan_never_moves_the_argmax", 4, "vllm#39391"),
        ("routers:nan_returns_the_sentinel", 4, "sglang#30079"),
        ("reported.experts:wraps_a_tokens_offset", 7, "sglang#29605"),
        ("routers:refuses_no_tokens", 10, "sglang#22455"),
        ("routers:softmax_ignores_the_bias", 17, "SGLang 0.5.23"),
    ],
    "grouped_moe_gate": [
        ("grouped_routers:drops_both_of_a_tied_best", 1),
        ("grouped_routers:waits_for_a_positive_group", 3, "vllm#24146"),
        ("grouped_routers:excludes_with_zero", 3, "aiter e4048607"),
        ("reported.experts:sometimes_zeroes_the_sum", 14, "sglang#11183"),
        ("reported.experts:refuses_wide_groups_from_64449_tokens", 15, "aiter#2369"),
        ("grouped_routers:divides_zero_by_zero", 16, "flashinfer#3803"),
        ("grouped_routers:subtracts_the_bias_again", 16, "flashinfer#3875"),
        ("grouped_routers:reads_the_bias_as_bfloat16", 16, "aiter e4048607"),
    ],
    "w8a8_gemm": [
        ("w8a8:rebuilds_strides_from_shapes", 8, "vllm#55534"),
        ("w8a8:splits_overlap", 11, "aiter#5286"),
        ("w8a8:masks_only_one_operand", 11),
        ("reported.experts:zeroes_its_split_sums_before_capture", 13, "aiter#4715", GRAPH),
        ("reported.experts:adds_splits_with_atomics", 14, "flashinfer#5034", RACE),
        ("w8a8:large_batches_need_whole_tiles", 15, "aiter#5206"),
        ("w8a8:negates_int8_to_take_its_size", 16),
    ],
    "mxfp4_gemm": [
        ("mxfp4:leaves_the_scales_shuffled", 8, "aiter#4406"),
        ("mxfp4:loads_scales_past_the_end", 11, "vllm#47323"),
        ("mxfp4:splits_by_elements_not_bytes", 11, "aiter#4867"),
        ("mxfp4:takes_the_lowest_scale_for_zero", 16),
        ("reported.experts:one_bucket_has_tiles_wider_than_a_group", 18, "sglang#39626"),
    ],
    "merge_states": [
        ("merges:takes_minus_50000_for_empty", 3),
        ("merges:takes_an_lse_of_zero_for_empty", 3),
        ("merges:wraps_a_tokens_offset", 7),
        ("merges:wraps_the_outputs_offset", 7, "", SIZE),
        ("merges:reads_the_lse_heads_first", 8),
        ("merges:gives_b_the_strides_of_a", 8),
        ("merges:subtracts_infinity_from_itself", 10, "flashinfer#4051"),
        ("merges:merges_whole_vectors_only", 11),
        ("merges:stops_at_512_columns", 11),
        ("merges:mixes_bases_beyond_64_heads", 15, "SGLang 0.5.23"),
        ("merges:has_tokens_on_the_grids_second_axis", 15),
        ("merges:gives_base_2_to_a_natural_merge", 16, "vllm#52796"),
        ("merges:subtracts_no_maximum", 16),
        ("merges:drops_a_side_10_below", 16),
        ("merges:rounds_its_weights", 16),
        ("merges:sums_in_fp16", 16),
        ("merges:keeps_the_larger_lse", 17),
    ],
    "cache_write": [
        ("writes:writes_padding_to_the_last_slot", 3),
        ("writes:skips_slot_0", 3),
        ("writes:stops_at_the_first_padding", 3),
        ("writes:multiplies_slots_in_32_bits", 7, "tokenspeed#748"),
        ("writes:wraps_an_unsigned_offset", 7),
        ("writes:wraps_in_a_packed_cache", 7, "tokenspeed#748", SIZE),
        ("writes:keeps_block_ids_in_16_bits", 7),
        ("writes:ignores_the_block_stride", 8, "flashinfer#527"),
        ("writes:ignores_heads_first", 8),
        ("writes:gives_v_the_stride_of_k", 8),
        ("writes:has_one_tile_of_4096", 11),
        ("writes:masks_the_position", 11),
        ("writes:multiplies_by_the_scale", 16, "vllm-xpu-kernels#475"),
        ("writes:assigns_values_to_bytes", 16, "vllm-xpu-kernels#475"),
        ("writes:does_not_saturate", 16, "vllm-xpu-kernels#475"),
        ("writes:saturates_at_240", 16),
        ("writes:truncates_to_fp8", 16),
        ("writes:flushes_subnormal_codes", 16),
        ("writes:loses_the_sign_of_zero", 16),
        ("writes:scales_v_like_k", 17),
        ("writes:writes_the_reserved_slot", 17),
        ("writes:judges_a_run_by_its_ends", 17),
    ],
    "tuned_lookup": [
        ("lookups:shares_its_cached_row", 12, "aiter#2169"),
        ("lookups:fallback_rejects_narrow_n", 18, "aiter#5206"),
        ("lookups:assumes_80_units", 18, "aiter#4634"),
        ("lookups:doubles_elements", 18, "aiter before 38e534a1"),
    ],
}
CATALOGUE = [Entry(op, *fields) for op, entries in _ENTRIES.items() for fields in entries]

# The module that holds each operation's CORRECT kernels, and its plainer FAULTY ones.
MODULES = {
    "top_k_top_p": "masks",
    "sample": "samplers",
    "speculative_sample": "chains",
    "window_top_k": "selections",
    "mqa_logits": "logits",
    "paged_mqa_logits": "pages",
    "indexer": "indexers",
    "moe_gate": "routers",
    "grouped_moe_gate": "grouped_routers",
    "w8a8_gemm": "w8a8",
    "mxfp4_gemm": "mxfp4",
    "merge_states": "merges",
    "cache_write": "writes",
    "tuned_lookup": "lookups",
}


def listed(module, what):
    """A kernel, or CORRECT or FAULTY, from one of these modules."""
    return getattr(importlib.import_module(f"targets.{module}"), what)


def correct_targets(op):
    return [f"{MODULES[op]}:{name}" for name in listed(MODULES[op], "CORRECT")]
