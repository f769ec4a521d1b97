"""A table of what is preconditioned, where, and in how much memory."""

from kfac_dist.factor import FactorForm
from kfac_dist.layers import Survey
from kfac_dist.options import Options
from kfac_dist.plan import Plan


def decomposed_bytes(form: FactorForm, options: Options) -> int:
    matrix = 0 if form.diagonal else form.size**2
    values = form.size if form.diagonal or options.compute_method == "eigen" else 0
    return form.groups * (matrix + values) * options.inv_dtype.itemsize


def _described(form: FactorForm) -> str:
    return f"{form.groups} x " * (form.groups > 1) + str(form.size) + " (diagonal)" * form.diagonal


def summary(survey: Survey, plan: Plan, options: Options) -> str:
    rows, left_alone = [["layer", "A", "G", "owner", "MB"]], dict(survey.left_alone)
    for layer in survey.layers:
        if layer not in plan.leader_of:
            names = ["weight"] if layer.bias is None else ["weight", "bias"]
            reason = "no call of its module has had a gradient yet"
            left_alone |= {f"{layer.name}.{name}".lstrip("."): reason for name in names}
            continue
        leader, jobs = plan.leader_of[layer], [job for job in plan.jobs if job.layer is layer]
        a = _described(layer.a.form) + (f" (as {leader.name})" if leader is not layer else "")
        owners = sorted({"team" if job.replicated else str(job.owner) for job in jobs})
        size = sum(factor.form.nbytes for factor in layer.factors.values())
        size += sum(
            decomposed_bytes(factor.form, options) for factor in {job.factor for job in jobs}
        )
        rows.append(
            [
                layer.name or "(model)",
                a,
                _described(layer.g.form),
                ", ".join(owners),
                f"{size / 1e6:.2f}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if left_alone:
        lines += ["", "Left alone:", *(f"{name}: {reason}" for name, reason in left_alone.items())]
    return "\n".join(lines)
