"""`--dtype`: the stage that trades exactness for size, and measures what that costs."""
