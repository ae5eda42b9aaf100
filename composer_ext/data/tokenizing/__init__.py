"""From records to samples: chat templates, the token cache, and the held-out split."""
