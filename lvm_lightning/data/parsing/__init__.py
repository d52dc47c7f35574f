"""The second stage parses cells of text as numbers, dates or categories."""
