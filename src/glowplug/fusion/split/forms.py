"""The form in which a layer reads its input. It decides what ranks send each other."""

from typing import Any

from glowplug.fusion.op import reads_operands


def form_at(plan: Any, tokens: int) -> str:
    """Describe the input that a `Linear`'s plan multiplies at this token count."""
    if not reads_operands(plan):
        routes = [route for route in plan.routes if route.min_tokens <= tokens]
        return f"rows, {routes[-1].activations}" if routes else "rows"
    return str(plan.activations_at(tokens).layout)


def forms_by_first_tokens(plan: Any) -> dict[int, str]:
    """Return each form, by the token count from which on the plan reads it."""
    forms = {1: form_at(plan, 1)}
    for route in plan.routes:
        form = form_at(plan, route.min_tokens)
        if form != forms[max(forms)]:
            forms[route.min_tokens] = form
    return forms


def runs_alike_in_chunks(plan: Any, tokens: int, chunk: int) -> bool:
    """Whether a chunk is quantized as all tokens are. Else chunks would change the result."""
    return form_at(plan, chunk) == form_at(plan, tokens)
