"""What people look at: summaries and self-contained HTML pages."""
