// A libcudart that counts DEVICES devices, since XLA allows peer access to no others.
// Every other symbol comes from the real one.
int cudaGetDeviceCount(int* count) {
  *count = DEVICES;
  return 0;
}
