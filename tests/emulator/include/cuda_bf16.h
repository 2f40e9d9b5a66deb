// CUDA's 16-bit and 8-bit floating-point types, whose arithmetic is done in float32. rlhf does not use float8, but
// candle's sources need the type to exist.
#pragma once

struct __nv_bfloat16 {
    uint16_t bits;
    __nv_bfloat16() = default;
    __nv_bfloat16(float value) : bits(emulator::round_to_bf16(value)) {}
    operator float() const { return emulator::widen(bits); }
};

struct __half {
    _Float16 value;
    __half() = default;
    __half(float value) : value(value) {}
    operator float() const { return value; }
};

struct __nv_fp8_e4m3 {
    uint8_t __x;
    __nv_fp8_e4m3() = default;
    __nv_fp8_e4m3(float) { emulator::fail("float8 is not emulated"); }
    explicit operator float() const { emulator::fail("float8 is not emulated"); }
};
#define __nv_cvt_fp8_to_halfraw(bits, kind) __half(float(__nv_fp8_e4m3()))

struct __nv_bfloat162 {
    __nv_bfloat16 x, y;
};

#define ARITHMETIC(T, op)                                    \
    inline T operator op(T a, T b) { return float(a) op float(b); } \
    inline T& operator op##=(T& a, T b) { return a = a op b; }
#define NARROW(T)                                                       \
    ARITHMETIC(T, +) ARITHMETIC(T, -) ARITHMETIC(T, *) ARITHMETIC(T, /) \
    inline T operator-(T x) { return -float(x); }                       \
    inline bool __hisnan(T x) { return isnan(float(x)); }               \
    inline T __hmax_nan(T a, T b) { return __hisnan(a) || a > b ? a : b; } \
    inline T __hmin_nan(T a, T b) { return __hisnan(a) || a < b ? a : b; } \
    inline T __habs(T x) { return fabsf(x); }                           \
    inline T hsqrt(T x) { return sqrtf(x); }                            \
    inline T hcos(T x) { return cosf(x); }                              \
    inline T hsin(T x) { return sinf(x); }                              \
    inline T hlog(T x) { return logf(x); }                              \
    inline T hexp(T x) { return expf(x); }
NARROW(__nv_bfloat16)
NARROW(__half)

#define PAIRED(name, op) \
    inline __nv_bfloat162 name(__nv_bfloat162 a, __nv_bfloat162 b) { return {a.x op b.x, a.y op b.y}; }
PAIRED(__hadd2, +) PAIRED(__hsub2, -) PAIRED(__hmul2, *) PAIRED(__hdiv2, /)

inline __nv_bfloat16 __float2bfloat16(float x) { return x; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline float __bfloat162float(__nv_bfloat16 x) { return x; }
inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 x) { return x.bits; }
inline __half __float2half(float x) { return x; }
inline float __half2float(__half x) { return x; }

// candle's headers mention these functions, but no kernel calls them.
template <class Result = int, class... Arguments>
Result unused(Arguments...);
#define atomicCAS unused
#define atomicMax unused
#define atomicMin unused
#define __half_as_ushort unused
#define __ushort_as_half unused<__half>
#define __float_as_int unused
#define __int_as_float unused
#define __double_as_longlong unused
#define __longlong_as_double unused
