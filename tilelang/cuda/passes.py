"""The passes that take a tile program to per-thread code, in order."""

from __future__ import annotations

from tilelang.cuda.contracts import addressed, flat, laid_out, per_thread, scheduled, tile_level
from tilelang.cuda.expand.byte_operands import arrange_byte_operands
from tilelang.cuda.expand.expand_ops import expand_ops
from tilelang.cuda.expand.masks import specialize_masks
from tilelang.cuda.expand.operand_order import keep_tensor_order
from tilelang.cuda.expand.promotion import promote_fp8_sums
from tilelang.cuda.expand.reducers import defer_updates, place_partials
from tilelang.cuda.expand.register_operands import forward_operands
from tilelang.cuda.expand.shape_loops import shape_loops
from tilelang.cuda.layouts.distribute import distribute_loops
from tilelang.cuda.layouts.hoist_reductions import hoist_reductions
from tilelang.cuda.layouts.infer_layouts import infer_layouts
from tilelang.cuda.layouts.stage_fragments import stage_fragments
from tilelang.cuda.lower.batching import batch_loads
from tilelang.cuda.lower.byte_transposes import use_byte_transposes
from tilelang.cuda.lower.cache_hints import keep_common_tiles_in_l1
from tilelang.cuda.lower.collectives import allocate_scratch
from tilelang.cuda.lower.flatten import flatten_buffers
from tilelang.cuda.lower.guards import guard_bounds
from tilelang.cuda.lower.index_checks import check_fragment_indices, check_memory_indices
from tilelang.cuda.lower.launch_bounds import free_registers
from tilelang.cuda.lower.load_forms import reform_loads
from tilelang.cuda.lower.lower_ops import lower_ops
from tilelang.cuda.lower.matrix_stores import use_matrix_stores
from tilelang.cuda.lower.prologue import open_and_close
from tilelang.cuda.lower.role_addresses import spare_address_registers
from tilelang.cuda.lower.unrolling import unroll_loops
from tilelang.cuda.lower.unswitch import unswitch_loops
from tilelang.cuda.lower.vectorize import vectorize
from tilelang.cuda.lower.wide_copies import widen_loads
from tilelang.cuda.memory.barriers import insert_barriers
from tilelang.cuda.memory.dynamic_shapes import bound_shared_shapes
from tilelang.cuda.schedule.chain_turns import take_turns
from tilelang.cuda.schedule.early_loads import keep_loads_early, start_loads_early
from tilelang.cuda.schedule.epilogues import add_first_values_last, overlap_epilogues
from tilelang.cuda.schedule.explicit import lower_explicit_calls, plan_explicit_work, record_explicit_operands
from tilelang.cuda.schedule.explicit_registers import trade_registers
from tilelang.cuda.schedule.gemm_chains import divide_chain
from tilelang.cuda.schedule.look_ahead import look_ahead
from tilelang.cuda.schedule.overlap import overlap_gemms
from tilelang.cuda.schedule.prefetch import record_async_copies
from tilelang.cuda.schedule.rings import lower_roles
from tilelang.cuda.schedule.scheduler import schedule
from tilelang.cuda.schedule.stores import forward_tiles
from tilelang.cuda.schedule.tile_counter import draw_tiles
from tilelang.cuda.schedule.waits import place_waits
from tilelang.cuda.threads.own_shares import check_skipped_shares
from tilelang.cuda.threads.thread_groups import form_thread_groups
from tilelang.cuda.tiling.cluster_tiles import spread_over_clusters
from tilelang.cuda.tiling.retile import retile
from tilelang.transform.accumulators import promote_accumulators
from tilelang.transform.check_races import mark_possible_races
from tilelang.transform.context import record_arguments
from tilelang.transform.defer_scales import defer_scales
from tilelang.transform.empty_work import drop_empty_work
from tilelang.transform.forward_tiles import keep_scans_in_registers
from tilelang.transform.known_multiples import record_multiples
from tilelang.transform.pass_manager import Contract, FunctionPass, KernelPass
from tilelang.transform.proved_tests import drop_proved_tests
from tilelang.transform.size_products import widen_products
from tilelang.transform.tensor_layouts import apply_tensor_layouts
from tilelang.transform.verify import verify
from tilelang.transform.wrapping import wrap_hashes

PASSES: tuple[KernelPass | FunctionPass | Contract, ...] = (
    # Check, and reduce the program to loops, gemms, reductions and scans.
    FunctionPass(bound_shared_shapes),
    record_arguments,
    wrap_hashes,
    promote_accumulators,
    widen_products,
    defer_updates,
    verify,
    mark_possible_races,
    Contract("well formed", ()),
    form_thread_groups,
    drop_empty_work,
    record_multiples,
    record_explicit_operands,
    keep_scans_in_registers,
    forward_tiles,
    FunctionPass(retile),
    spread_over_clusters,
    expand_ops,
    apply_tensor_layouts,
    defer_scales,
    drop_proved_tests,
    shape_loops,
    Contract("at tile level", (tile_level,)),
    promote_fp8_sums,
    keep_tensor_order,
    forward_operands,
    specialize_masks,
    divide_chain,
    arrange_byte_operands,
    # Decide where each element lives.
    infer_layouts,
    place_partials,
    stage_fragments,
    hoist_reductions,
    add_first_values_last,
    widen_loads,
    allocate_scratch,
    Contract("laid out", (tile_level, laid_out)),
    # Decide when each operation runs.
    plan_explicit_work,
    schedule,
    use_byte_transposes,
    take_turns,
    overlap_gemms,
    start_loads_early,
    place_waits,
    distribute_loops,
    Contract("scheduled", (tile_level, laid_out, addressed, scheduled)),
    use_matrix_stores,
    lower_explicit_calls,
    insert_barriers,
    keep_loads_early,
    # Write out what one thread does.
    check_skipped_shares,
    overlap_epilogues,
    look_ahead,
    Contract("lowered in part", (addressed,)),
    FunctionPass(draw_tiles),
    lower_roles,
    trade_registers,
    check_fragment_indices,
    lower_ops,
    unroll_loops,
    Contract("per thread", (addressed, per_thread)),
    open_and_close,
    vectorize,
    guard_bounds,
    batch_loads,
    unswitch_loops,
    reform_loads,
    check_memory_indices,
    flatten_buffers,
    spare_address_registers,
    keep_common_tiles_in_l1,
    record_async_copies,
    free_registers,
    Contract("flat", (addressed, per_thread, flat)),
)
