// The kernel that `RowSums` describes. After a change, run scripts/compile-kernels.

typedef unsigned long long size;

// One thread owns each value of each target row, so sums need no atomics and have a fixed order.
template <typename T>
__device__ void sum_rows(T *to, const T *from, const unsigned *targets, const unsigned *bounds,
                         const unsigned *sources, size rows, size width, size accumulate) {
    size first = (size)blockIdx.x * blockDim.x + threadIdx.x;
    for (size index = first; index < rows * width; index += (size)gridDim.x * blockDim.x) {
        size row = index / width, column = index % width;
        T *target = to + targets[row] * width + column;
        unsigned next = bounds[row];
        T sum = accumulate ? *target : from[sources[next++] * width + column];
        for (; next < bounds[row + 1]; next++) {
            sum += from[sources[next] * width + column];
        }
        *target = sum;
    }
}

#define KERNEL(name, T)                                                                         \
    extern "C" __global__ void name(T *to, const T *from, const unsigned *targets,              \
                                    const unsigned *bounds, const unsigned *sources, size rows, \
                                    size width, size accumulate) {                              \
        sum_rows(to, from, targets, bounds, sources, rows, width, accumulate);                  \
    }

KERNEL(sum_rows_f32, float)
KERNEL(sum_rows_f64, double)
