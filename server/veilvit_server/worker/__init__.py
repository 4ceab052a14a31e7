"""Work that no request waits for: training, and tidying up."""
