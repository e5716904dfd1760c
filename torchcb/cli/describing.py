"""What a command made of each column, so that a misread table shows at once."""

from torchcb.data import Schema
from torchcb.data.columns import counted
from torchcb.envs import Environment, Table

KINDS = {"id": "id", "list": "list", "text": "text", "date": "date"}


def describe(env: Environment, rounds: int) -> str:
    """What is about to be played."""
    playing, schema = f"Playing {counted(rounds, 'round')} of", env.schema
    if schema is None or not isinstance(env, Table):
        return f"{playing} {type(env).__name__}."
    lines = _columns(schema)
    if of := schema.candidates:
        named = f", named by {of.name}," if of.name else ""
        lines += [f"and candidates{named} with", *_columns(of)]
    if env.slots:
        lines.append(f"  {counted(env.slots, 'place')} to fill in each round")
    if env.spec.interval:
        lines.append("  an action from {:g} to {:g}".format(*env.spec.interval))
    if env.left_out:
        lines.append(f"  left out, as empty or an index (see --keep): {_some(env.left_out)}")
    if schema.tokens:
        lines.append("  To read a column otherwise, pass --kinds COLUMN=KIND.")
    return "\n".join([f"{playing} {'requests' if of else 'a table'} with", *lines])


def _columns(schema: Schema) -> list[str]:
    texts = [f"{name} ({counted(len(of), 'value')})" for name, of in schema.categories.items()]
    parts = {"number": schema.numbers, "categorical column": texts}
    for name, kind in schema.kinds.items():
        kind, _, format = kind.partition(":")
        if name not in schema.categories or kind != "id":
            parts.setdefault(KINDS[kind], []).append(f"{name} ({format})" if format else name)
    parts["action"] = schema.actions
    return [f"  {counted(len(of), kind)}: {_some(of)}" for kind, of in parts.items() if of]


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:8], "...", *names[-3:]])
