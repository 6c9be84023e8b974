"""What the readers of all recipes share: compression, encodings, CSV, XLSX and JSON, each with its limits."""
