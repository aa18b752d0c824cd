"""What holds for a graph's values in every run that succeeds. Unknown is always an answer."""
