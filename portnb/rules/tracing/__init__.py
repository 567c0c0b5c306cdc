"""TorchScript tracing, TensorBoard graphs, export and compile."""
