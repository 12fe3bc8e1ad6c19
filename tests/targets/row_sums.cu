// A block sums each row. It takes the row in tiles, each of which goes through shared memory.

constexpr int kThreads = 64;

template <bool kWaits>
__global__ void row_sums(const float* x, float* out, int width) {
  __shared__ float tile[kThreads];
  const float* row = x + static_cast<long>(blockIdx.x) * width;
  float total = 0;
  for (int start = 0; start < width; start += kThreads) {
    int column = start + threadIdx.x;
    tile[threadIdx.x] = column < width ? row[column] : 0;  // overwrites
    __syncthreads();
    for (int i = 0; i < kThreads; ++i) total += tile[i];  // is overwritten
    if (kWaits) __syncthreads();
  }
  if (threadIdx.x == 0) out[blockIdx.x] = total;
}

extern "C" void launch(const float* x, float* out, int rows, int width, bool waits) {
  (waits ? row_sums<true> : row_sums<false>)<<<rows, kThreads>>>(x, out, width);
}
