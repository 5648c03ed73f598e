"""Infrastructure shared by the ops: argument validation, backend selection, dispatch and kernel verification."""
