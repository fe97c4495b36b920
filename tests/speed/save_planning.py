"""Rank 0's CPU time to plan a save of Qwen3-8B with AdamW's state at 512 shards, against torch's planner"""

import gc
import math
import pickle
import time

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from oellm.config.flavors import flavor_shape
from oellm.models.torch_free import describe
from oellm.training.save_plan import GlobalPlan, describe_items, describe_results, unpack
from tests.speed.measure import Result

FLAVOR = "Qwen3-8B"
SHARDS = 512
BASELINE_LAYERS = 1  # torch's time grows with the number of tensors, and is scaled up from so many layers.
LIMIT_SECONDS = 5


def item(name, size, shard):
    """What FSDP's shard holds of a tensor. No tensor is made."""
    offsets = sizes = torch.Size()
    if size:
        rows = math.ceil(size[0] / SHARDS)
        first = min(shard * rows, size[0])
        offsets = torch.Size([first] + [0] * (len(size) - 1))
        sizes = torch.Size([min(rows, size[0] - first), *size[1:]])
    data = TensorWriteData(ChunkStorageMetadata(offsets, sizes), TensorProperties(torch.float32), torch.Size(size))
    kind = WriteItemType.SHARD if size else WriteItemType.TENSOR
    return WriteItem(MetadataIndex(name, offsets), kind, tensor_data=data)


def held_by(shard, weights):
    items = []
    for name, size in weights.items():
        items.append(item(name, size, shard))
        for entry, entry_size in (("exp_avg", size), ("exp_avg_sq", size), ("step", ())):
            items.append(item(f"optimizer.state.{name}.{entry}", entry_size, shard))
    return items


def written(items, rank):
    file = f"__{rank}_0.distcp"
    return [WriteResult(each.index, 1, _StorageInfo(file, number << 20, 1 << 20)) for number, each in enumerate(items)]


def timed(work):
    began = time.process_time()
    result = work()
    return time.process_time() - began, result


def our_seconds(weights):
    """Of the first save, of a later one, and of one whose pieces have moved within their files."""
    held = [held_by(shard, weights) for shard in range(SHARDS)]
    descriptions = [describe_items(items, {}) for items in held]
    planning, plan = timed(lambda: GlobalPlan(descriptions))
    dealing, shares = timed(plan.shares)
    own = [[items[number] for number in unpack(share)] for items, share in zip(held, shares)]
    results = [describe_results(items, written(items, rank)) for rank, items in enumerate(own)]
    indexing, _ = timed(lambda: plan.index(results))

    # Every save also describes the rank's own items, and where they were written.
    as_a_rank, _ = timed(
        lambda: (describe_items(held_by(0, weights), {}), describe_results(own[0], written(own[0], 0)))
    )
    received = [bytes(bytearray(message)) for message in results]
    again, _ = timed(lambda: plan.index(received))
    return as_a_rank + planning + dealing + indexing, as_a_rank + again, as_a_rank + indexing


def torch_seconds(weights):
    """The same work in `dcp.save`, which does it at every save."""
    held = [held_by(shard, weights) for shard in range(SHARDS)]
    paths = {each.index.fqn: (each.index.fqn,) for each in held[0]}
    sent = [pickle.dumps(SavePlan(items, planner_data=paths)) for items in held]
    planner = DefaultSavePlanner()
    planner.set_up_planner({}, None, True)
    planning, (plans, index) = timed(lambda: planner.create_global_plan([pickle.loads(each) for each in sent]))
    dealing, _ = timed(lambda: [pickle.dumps(plan) for plan in plans])
    results = [pickle.dumps(written(plan.items, rank)) for rank, plan in enumerate(plans)]

    def write_index():
        index.storage_data = {each.index: each.storage_data for sent in results for each in pickle.loads(sent)}
        pickle.dumps(index)

    return planning + dealing + timed(write_index)[0]


def run(scratch):
    weights = describe(flavor_shape("qwen3_custom", FLAVOR)).sizes
    few = describe(flavor_shape("qwen3_custom", FLAVOR, n_layers=BASELINE_LAYERS)).sizes
    gc.disable()  # As in training.
    try:
        first, later, moved = our_seconds(weights)
        baseline = torch_seconds(few) * len(weights) / len(few)
    finally:
        gc.enable()
    yield Result("the first save", f"{first:.1f} s", f"torch {baseline:.0f} s; {first / baseline:.0%}")
    yield Result("a later save", f"{later:.2f} s", "", f"under {LIMIT_SECONDS} s", later < LIMIT_SECONDS)
    yield Result("a later save, if a plain value has changed its length", f"{moved:.1f} s")
