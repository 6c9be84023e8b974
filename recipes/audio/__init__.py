"""What the speech recipes share: corpora, decoding, log-mel features and text. Not a public API."""
