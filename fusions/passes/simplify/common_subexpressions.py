from fusions.rewrite import Kind, Match, Replacement, any_op, rule


@rule(any_op(), kind=Kind.CLEANUP)
def common_subexpression_elimination(m: Match) -> Replacement:
    """Compute once what several nodes compute alike."""
    first = m.workspace.twins.get(m.root)
    if first is None or not m.workspace.is_alive(first):
        return None
    m.include(first)
    return dict(zip(m.root.outputs, first.outputs))
