"""Scanshard against what people write today. Run with `make bench`; the method is in docs/performance.md."""
