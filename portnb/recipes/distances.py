"""Pairwise distances with second derivatives, and a gradient of zero where two points coincide."""

import torch


def cdist_by_differences(
    x1: torch.Tensor,
    x2: torch.Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> torch.Tensor:
    """`torch.cdist`; holds every pair's difference, except where torch too would use a matrix product."""
    many = max(x1.shape[-2], x2.shape[-2]) > 25 and compute_mode != "donot_use_mm_for_euclid_dist"
    if p == 2 and (many or compute_mode == "use_mm_for_euclid_dist"):
        squared = x1.square().sum(-1)[..., :, None] + x2.square().sum(-1)[..., None, :] - 2 * x1 @ x2.mT
        return power_flat_at_zero(squared, 0.5)
    return length_of_differences(x1[..., :, None, :] - x2[..., None, :, :], p)


def pdist_by_differences(input: torch.Tensor, p: float = 2.0) -> torch.Tensor:
    """`F.pdist`; holds every pair's difference."""
    first, second = torch.triu_indices(len(input), len(input), 1, device="cpu").to(input.device)
    return length_of_differences(input.index_select(0, first) - input.index_select(0, second), p)


def length_of_differences(differences: torch.Tensor, p: float) -> torch.Tensor:
    """The p-norm along the last axis."""
    if p < 0:
        raise ValueError(f"a distance needs p >= 0, not {p}")
    if p == 2:
        return power_flat_at_zero(differences.square().sum(-1), 0.5)
    sizes = differences * differences.detach().sign()
    if p == 0:
        return sizes.sign().sum(-1)
    if p == torch.inf:  # as in torch, each of several largest differences gets the whole gradient
        largest = sizes.detach().amax(-1, keepdim=True)
        return largest[..., 0] + torch.where(sizes == largest, sizes - largest, 0).nan_to_num().sum(-1)
    return power_flat_at_zero(power_flat_at_zero(sizes, p).sum(-1), 1 / p)


def power_flat_at_zero(x: torch.Tensor, exponent: float) -> torch.Tensor:
    """`x ** exponent`, with zero for the value and its derivatives where x <= 0."""
    return x.masked_fill(x <= 0, 1).pow(exponent).masked_fill(x <= 0, 0)
