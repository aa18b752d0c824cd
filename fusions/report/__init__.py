"""What a run found and did, as data, as text and as a page."""
