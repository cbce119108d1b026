"""A model of several outputs in words."""

from scalegp._model.columns import describe_columns
from scalegp._model.summary import describe_backend, laid_out
from scalegp._outputs.model import SeveralOutputs
from scalegp.kernels._inspection import in_one_line

_MOST_LISTED = 16


def _outputs(model: SeveralOutputs) -> list[str]:
    correlation = model.correlation()
    lines = []
    for output, name in enumerate(model.names[:_MOST_LISTED]):
        words = [f"{model.counts[output]:,} rows", f"noise std {model.noise[output] ** 0.5:.4g}"]
        if (warp := model.warps[output]) is not None:
            words.append(f"transform {warp.kind}")
        others = abs(correlation[output])
        others[output] = 0
        if others.any():
            closest = others.argmax()
            words.append(
                f"correlation {correlation[output, closest]:.2f} with {model.names[closest]}"
            )
        lines.append(f"{name}: {', '.join(words)}")
    n_more = len(model.names) - len(lines)
    return [*lines, f"and {n_more:,} more"] if n_more else lines


def summarise_outputs(model: SeveralOutputs) -> str:
    kernels = dict.fromkeys(map(in_one_line, model.kernels[:_MOST_LISTED]))
    backends = dict.fromkeys(describe_backend(group.backend) for group in model.groups)
    return laid_out(
        [
            ("Data", f"{model.schema.n_columns} inputs and {len(model.names):,} outputs"),
            *(("Column", line) for line in describe_columns(model.schema, None)),
            *(("Output", line) for line in _outputs(model)),
            *(("Backend", backend) for backend in backends),
            *(("Kernel", kernel) for kernel in kernels),
            ("Log evidence", f"{model.log_evidence:,.2f}"),
            ("Converged", "yes" if model.record.converged else "no"),
            *(("Chosen", choice) for choice in model.record.choices),
        ]
    )
