from fusions.rewrite import Editor, planner


@planner()
def dead_code_elimination(editor: Editor) -> None:
    """Remove nodes and weights that no output depends on. Unknown operators stay."""
    editor.remove_dead()
