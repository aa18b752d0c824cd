"""The flags that trade some of a language model's contract for speed."""
