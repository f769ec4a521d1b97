"""The wrapper's rules that no recording covers."""

import copy
import math

import pytest
import torch

from lkf import KFOptimizerWrapper, LKFOptimizer
from support.data import assert_same, through_a_file
from support.lkf_cases import Potential, frames


def wrapped(device="cpu", seed=0, **options):
    model = Potential(device=device)
    optimizer = LKFOptimizer(model.parameters(), block_size=10, seed=seed)
    return KFOptimizerWrapper(model, optimizer, 4, 4, **options)


def assert_made_the_update(wrapper, twin, y, residual, coefficients, p, divisor):
    (coefficients * residual.sign() * y).sum().backward()
    twin.optimizer.set_grad_prefactor(divisor)
    twin.optimizer.step(math.sqrt(3) * p * residual.abs().mean() / 7)
    torch.testing.assert_close(
        wrapper.optimizer.weights, twin.optimizer.weights, rtol=0, atol=1e-13
    )


@pytest.mark.parametrize("masked", [False, True])
def test_denoising_uses_minus_p_and_leaves_masked_atoms_out(real_device, masked):
    wrapper, twin = wrapped(real_device), wrapped(real_device)
    (inputs, _, label), atoms = frames(0, real_device), [1, 5, 5, 2]
    mask = torch.rand(3, 7, device=real_device) < 0.5
    holed = label.where(mask[..., None], math.nan) if masked else label
    returned = wrapper.update_denoise_coord(inputs, holed, 2.5, masked, mask, atoms=atoms)
    y = twin.model(**inputs, skip_loss=True)[0]["updated_coord"]
    assert_same(returned["updated_coord"], y)
    kept = mask[:, atoms, None] if masked else 1
    residual = (label - y.detach())[:, atoms] * kept
    assert_made_the_update(wrapper, twin, y[:, atoms], residual, 2.5 * kept, 2.5, 3 * 7 * 4)


def test_the_virial_counts_its_upper_triangle(real_device):
    wrapper, twin = wrapped(real_device), wrapped(real_device)
    inputs, label = frames(0, real_device)[0], torch.randn(3, 3, 3, device=real_device).double()
    returned = wrapper.update_virial(inputs, label, 0.5)
    virial = twin.model(**inputs, skip_loss=True)[0]["virial"]
    assert_same(returned, virial)
    rows, columns = torch.triu_indices(3, 3)
    y, wanted = virial.view(3, 3, 3)[:, rows, columns], label[:, rows, columns]
    assert_made_the_update(wrapper, twin, y, wanted - y.detach(), 0.5, 0.5, 7)


def test_flat_labels_are_reshaped_and_true_predictions_returned():
    wrapper, twin = wrapped(), wrapped()
    inputs, energy, force = frames(0)
    predicted = twin.model(**inputs, skip_loss=True)[0]["energy"]
    assert_same(wrapper.update_energy(inputs, energy, 3), predicted)
    wrapper.update_force(inputs, force.flatten(1))
    twin.update_energy(inputs, energy[:, None], 3)
    twin.update_force(inputs, force)
    assert_same(wrapper.optimizer.weights, twin.optimizer.weights)


def test_draws_outlive_the_wrapper_and_resume_with_the_optimizer():
    inputs, _, force = frames(0)
    kept, renewed, other = wrapped(), wrapped(), wrapped(seed=1)
    random_state = torch.get_rng_state()
    for _ in range(4):
        model = copy.deepcopy(renewed.model)
        optimizer = LKFOptimizer(model.parameters(), block_size=10)
        optimizer.load_state_dict(through_a_file(renewed.optimizer.state_dict()))
        renewed = KFOptimizerWrapper(model, optimizer, 4, 4)
        for wrapper in kept, renewed, other:
            wrapper.update_force(inputs, force)
    assert_same(renewed.optimizer.weights, kept.optimizer.weights)
    assert not torch.equal(other.optimizer.weights[0], kept.optimizer.weights[0])
    assert_same(torch.get_rng_state(), random_state)


def test_a_generator_makes_the_draws():
    inputs, _, force = frames(0)
    drawing, given = wrapped(generator=torch.Generator().manual_seed(5)), wrapped()
    drawing.update_force(inputs, force)
    given.update_force(
        inputs, force, atoms=torch.randint(7, (4,), generator=torch.Generator().manual_seed(5))
    )
    assert_same(drawing.optimizer.weights, given.optimizer.weights)


def test_bad_arguments():
    wrapper, (inputs, energy, force) = wrapped(), frames(0)
    for call, message in [
        (lambda: KFOptimizerWrapper(wrapper.model, wrapper.optimizer, 5, 2), "multiple"),
        (lambda: wrapper.update_energy(inputs, energy[:2]), r"Etot_label has the shape \[2\]"),
        (lambda: wrapper.update_energy(inputs, energy, 0), "update_prefactor must be"),
        (lambda: wrapper.update_force(inputs, force[:, 1:]), r"shape \[3, 6, 3\]"),
        (lambda: wrapper.update_force(inputs, force.mT), r"shape \[3, 3, 7\]"),
        (lambda: wrapper.update_force(inputs, force, atoms=[0, 1, 2, 7]), "integers below 7"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert wrapper.optimizer.updates == 0
