from fusions.rewrite import Editor, planner


@planner()
def dead_code_elimination(editor: Editor) -> None:
    """Removes the nodes and weights that no output depends on, but keeps unknown operators, which
    may do more than compute."""
    editor.remove_dead()
