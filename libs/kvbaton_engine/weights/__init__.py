"""Reading a checkpoint's tensors, in each format, and keeping what is made from them."""
