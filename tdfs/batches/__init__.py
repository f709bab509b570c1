"""From a `Batch` of columns to what a user gets: samples, or one TensorDict or dict."""
