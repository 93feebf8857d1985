#include <torch/extension.h>
#include <cuda_runtime.h>

__global__ void depthwise_conv_kernel(
    const float* input, const float* weight, const float* bias, float* output,
    int total, int channels, int height, int width, int out_height, int out_width, int kernel_size, int stride) {
    int idx = blockIdx.x * blockDim.x + threadIdx.x;
    if (idx >= total) return;

    int ow = idx % out_width;
    int oh = (idx / out_width) % out_height;
    int plane = idx / (out_width * out_height);
    int c = plane % channels;

    float sum = bias[c];
    for (int kh = 0; kh < kernel_size; kh++) {
        for (int kw = 0; kw < kernel_size; kw++) {
            float value = input[(plane * height + oh * stride + kh) * width + ow * stride + kw];
            sum += value * weight[(c * kernel_size + kh) * kernel_size + kw];
        }
    }
    output[idx] = sum;
}

torch::Tensor depthwise_conv_cuda(torch::Tensor input, torch::Tensor weight, torch::Tensor bias, int stride) {
    const int channels = input.size(1);
    const int height = input.size(2);
    const int width = input.size(3);
    const int kernel_size = weight.size(2);
    const int out_height = (height - kernel_size) / stride + 1;
    const int out_width = (width - kernel_size) / stride + 1;

    auto options = torch::TensorOptions().dtype(input.dtype()).device(input.device());
    auto output = torch::empty({input.size(0), channels, out_height, out_width}, options);

    const int total = output.numel();
    const int threads = 256;
    depthwise_conv_kernel<<<(total + threads - 1) / threads, threads>>>(
        input.data_ptr<float>(), weight.data_ptr<float>(), bias.data_ptr<float>(), output.data_ptr<float>(),
        total, channels, height, width, out_height, out_width, kernel_size, stride);

    return output;
}
