"""Write models. A cut or a checkpoint gives a `LazyModel`, and each format writes that."""
