"""The benchmarks' PyTorch peers compute the same losses and gradients as webseg."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from benchmarks.step_cases import NUM_CLASSES, OLD_CLASS_COUNT, STEP_CASES
from tests.support.kernel_targets import use_kernels
from tests.tiny import relative_error
from webseg_jax.models import pretrained
from webseg_jax.models.layers import DATA_AXIS
from webseg_jax.models.network import SegmentationNetwork, initialize_head, merge_variables
from webseg_jax.objectives import bind_objective
from webseg_jax.objectives.wilson import TEACHER_KEY

torch = pytest.importorskip("torch")
torch_steps = pytest.importorskip("benchmarks.torch_steps")

TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def convert_weights(network, torch_network, **extra_modules):
    """Returns the weights of `torch_network` and of the head's `extra_modules` as `network`'s variables."""
    state_dict = torch.nn.ModuleDict(extra_modules).state_dict() | torch_network.state_dict()
    arrays = {key: tensor.numpy().copy() for key, tensor in state_dict.items()}
    backbone = {key.removeprefix("backbone."): array for key, array in arrays.items() if "backbone." in key}
    head = {}
    for path, leaf in flatten_dict(jax.eval_shape(lambda: initialize_head(network, 64, 0))).items():
        array = arrays[".".join([*path[2:-1], TORCH_NAMES[path[-1]]])]
        head[path] = (array.transpose(2, 3, 1, 0) if array.ndim == 4 else array).reshape(leaf.shape)
    backbone_variables = pretrained.convert_state_dict(network.backbone_settings, backbone, "peer")
    return merge_variables(backbone_variables, unflatten_dict(head))


def create_peer(case, is_tuned):
    torch.manual_seed(0)
    peer = torch_steps.create_loss_module(case, is_tuned)
    for name in ("network", "localizer"):
        if hasattr(peer, name):
            getattr(
                peer, name
            ).classifier.weight.data *= 8  # Confident scores activate the CRF and SSS terms.
    return peer


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("sec-resnet50", "cpu"),
        ("deeplab-resnet50", "tpu"),
        ("wilson-resnet101", "cpu"),
        ("wilson-resnet101", "tpu"),
    ],
)
def test_step_matches_loss_and_gradient_of_both_peers(name, target):
    case = STEP_CASES[name]
    head = dataclasses.replace(case.head, width=16, dropout=0, localizer=case.head.localizer and (16, 3))
    case = dataclasses.replace(case, depth=18, size=97, head=head)
    network = SegmentationNetwork(dataclasses.replace(case.backbone, dtype="float32"), head, NUM_CLASSES)
    batch = case.create_batch(3)
    batch["mask"][0, :3] = 255
    peers = [create_peer(case, is_tuned) for is_tuned in (False, True)]
    if case.objective == "wilson":
        variables = convert_weights(network, peers[0].network, localizer=peers[0].localizer)
        teacher = network.clone(
            num_classes=OLD_CLASS_COUNT, head_settings=dataclasses.replace(head, localizer=())
        )
        variables["stats"][TEACHER_KEY] = convert_weights(teacher, peers[0].teacher)
    else:
        variables = convert_weights(network, peers[0].network)
    objective = bind_objective(case.objective, network, old_class_count=OLD_CLASS_COUNT)

    def compute_loss(params, stats, device_batch):
        result = objective({"params": params, "stats": stats}, device_batch, None)
        return sum(loss_sum.sum() / count.sum() for loss_sum, count in result.losses.values())

    differentiate = jax.vmap(jax.value_and_grad(compute_loss), in_axes=(None, None, 0), axis_name=DATA_AXIS)
    device_batches = jax.tree.map(lambda leaf: jnp.array(leaf[None]), case.add_loader_keys(batch))
    with use_kernels(target):
        loss, gradients = jax.jit(differentiate)(variables["params"], variables["stats"], device_batches)
    stem_gradients = gradients["backbone"]["stem"]

    for peer in peers:
        expected_loss = peer(**{key: torch.tensor(value) for key, value in batch.items()})
        expected_loss.backward()
        is_approximate = case.objective == "sec" and not peer.is_tuned  # pydensecrf uses a lattice.
        tolerance_factor = 100 if is_approximate else 1
        assert loss[0] == pytest.approx(expected_loss.item(), rel=2e-4 * tolerance_factor)
        backbone = peer.network.backbone
        for name, expected in (
            ("kernel", backbone.conv1.weight.grad.permute(2, 3, 1, 0)),
            ("scale", backbone.bn1.weight.grad),
        ):
            assert relative_error(stem_gradients[name][0], expected) < 5e-3 * tolerance_factor
