"""The client's side of training, on the images of one site."""
