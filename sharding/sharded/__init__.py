"""The back end on TorchRec and FBGEMM."""
