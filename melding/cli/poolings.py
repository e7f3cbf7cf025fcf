"""Each [poolings.NAME] table as a pooling rule."""

from melding import pooling
from melding.cli.entries import Entry
from melding.cli.specification import TOP_LEVEL

MOST_POOLINGS = 50
_KEYS = {
    "logarithmic": ["weights"],
    "linear": ["weights"],
    "product_of_experts": [],
    "dictatorial": ["owner", "rest"],
}


def parse_poolings(entry: Entry) -> dict[str, pooling.PoolingRule]:
    if not entry:
        return {"logarithmic": pooling.Logarithmic()}
    wanted = f"a [poolings.NAME] table for each of 1 to {MOST_POOLINGS} rules"
    if not 1 <= len(tables := entry.table(wanted)) <= MOST_POOLINGS:
        raise entry.expected(wanted)
    return {label: _rule(table) for label, table in tables.items()}


def _rule(table: Entry) -> pooling.PoolingRule:
    table.table('a table such as { rule = "linear" }')
    if not table["rule"]:
        table.only(["rule", "weights", "owner", "rest"], TOP_LEVEL)
    rule = table["rule"].choice(_KEYS)
    table.only(["rule", *_KEYS[rule]], TOP_LEVEL)
    if rule == "product_of_experts":
        return pooling.ProductOfExperts()
    if rule == "dictatorial":
        rest = _rule(table["rest"]) if table["rest"] else None
        return pooling.Dictatorial(_owner(table["owner"]), rest)
    with table["weights"].blamed():
        kind = pooling.Linear if rule == "linear" else pooling.Logarithmic
        return kind(_weights(table["weights"]))


def _owner(entry: Entry) -> str | dict[str, str]:
    if isinstance(entry.value, dict):
        return {name: own.text("a sub-model's name") for name, own in entry.table().items()}
    return entry.text("a sub-model's name, or a table from shared names to sub-models")


def _weights(entry: Entry) -> dict[str, float] | float | None:
    if not entry:
        return None
    if type(entry.value) in (int, float):
        return entry.number()
    weights = entry.table("a table from sub-model names to weights, or one weight for all")
    return {name: own.number() for name, own in weights.items()}
