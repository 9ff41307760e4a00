"""For each process of a launch: FSDP 2 on the CPU, which torch supports and accelerate does not."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from qavit_hf.evaluation import evaluate
from qavit_hf.training.sharding import gathered
from tests.tiny import picture, tiny_model
from tests.training.runs import examples


def main():
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    (plain, processor), (sharded, _) = tiny_model(), tiny_model()
    for model in (plain, sharded):
        torch.manual_seed(0)
        model.add_lora()
    for unit in (*sharded.host.model.text_model.layers, sharded):
        fully_shard(unit, mesh=mesh)
    register_fsdp_forward_method(sharded, "generate")
    batch = processor([picture(0), picture(1)], ["what?", "how many signs?"], ["red", "7"])

    # Three questions in batches of one leave the processes with unequal work. Training must go on afterwards.
    for _ in range(2):
        for model in (plain, sharded):
            model(**batch).loss.backward()
        for ours, expected in zip(sharded.parameters(), plain.parameters(), strict=True):
            if expected.requires_grad:
                torch.testing.assert_close(ours.grad.full_tensor(), expected.grad)
        with gathered(sharded, reshard_after_forward=True):
            ours, expected = (evaluate(model, processor, examples(3), batch_size=1) for model in (sharded, plain))
        assert [row.prediction for row in ours.predictions] == [row.prediction for row in expected.predictions]
    torch.distributed.barrier()
    print("sharded equals plain")


if __name__ == "__main__":
    main()
