int shift(float* x, const float* by, int n) {
  for (int i = 0; i < n; ++i) x[i] += *by;
  return n;
}
