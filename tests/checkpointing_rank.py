"""`test_checkpoints` runs this under torchrun, with `save FOLDER` or `load FOLDER`."""

import sys

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh

from tests.harness import whole
from tests.ranks.test_dtensors import Whole, batch
from vp_xent.cli.ranks import joined

CLASSES = 301  # which neither 2 nor 3 divides


def main(action, folder):
    with joined() as world:
        mesh = world.group and DeviceMesh.from_group(world.group, world.device.type)
        model = Whole(CLASSES, mesh, world.device, tied=False, seed=action == "save")
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        if action == "save":
            model(*batch(CLASSES)).backward()
            optimizer.step()
            dcp.save(state_of(model, optimizer), checkpoint_id=f"{folder}/checkpoint")
            torch.save(gathered(model, optimizer), f"{folder}/whole-{world.rank}")
        else:
            state = state_of(model, optimizer)
            dcp.load(state, checkpoint_id=f"{folder}/checkpoint")
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["adam"]
            )
            want = torch.load(f"{folder}/whole-0")
            assert all(each.any() for each in want)
            torch.testing.assert_close(gathered(model, optimizer), want, rtol=0, atol=0)

            model = Whole(CLASSES, world.group, world.device, tied=False)  # plain parameters
            dcp.load({"model": model.state_dict()}, checkpoint_id=f"{folder}/checkpoint")
            plain = [whole(each) for each in model.state_dict().values()]
            torch.testing.assert_close(plain, want[::3], rtol=0, atol=0)
            print("loaded bit for bit")


def state_of(model, optimizer):
    return dict(zip(("model", "adam"), get_state_dict(model, optimizer), strict=True))


def gathered(model, optimizer):
    """Gather each parameter and its two moments."""
    states = [(each, optimizer.state[each]) for each in model.parameters()]
    return [whole(t.detach()) for p, s in states for t in (p, s["exp_avg"], s["exp_avg_sq"])]


if __name__ == "__main__":
    main(*sys.argv[1:])
