// The kernel that takes items from where they lie to their places, and makes values of them.
//
// Its results are the host's, bit for bit. CuPy has the GPU flush small floats to zero, and a GPU
// drops a NaN's payload. So floats are rounded by integer steps, and arithmetic is in doubles,
// which are wide enough that rounding twice gives what rounding once would. Nothing may be fused.
typedef unsigned char u8;
typedef unsigned long long u64;
typedef long long i64;

struct Type {
  i64 kind; // 'b', 'i', 'u' or 'f'
  i64 nbytes, fraction_bits;
};

struct Axis {
  i64 length, source_step, target_step;
  i64 first_listed; // or -1, where the steps hold
};

struct Offsets {
  i64 source, target;
};

// A product or a sum, which is rounded to its own type and then to the target's.
struct Step {
  Type type; // of no bytes if the step is left out
  double operand;
};

struct Plan {
  Type from, to;
  i64 swaps, missing_count;
  Step scale, offset;
  i64 axis_count;
};

constexpr u64 SIGN = 1ull << 63, INFINITE = 0x7ffull << 52, QUIET = 1ull << 51;

__device__ u64 load(const u8 *at, int nbytes) {
  if (((u64)at & (nbytes - 1)) == 0) {
    if (nbytes == 8) return *(const u64 *)at;
    if (nbytes == 4) return *(const unsigned *)at;
    if (nbytes == 2) return *(const unsigned short *)at;
  }
  u64 bits = 0;
  for (int i = 0; i < nbytes; i++) bits |= (u64)at[i] << 8 * i;
  return bits;
}

__device__ void store(u8 *at, int nbytes, u64 bits) {
  if (nbytes == 1 || (u64)at & (nbytes - 1))
    for (int i = 0; i < nbytes; i++) at[i] = bits >> 8 * i;
  else if (nbytes == 8) *(u64 *)at = bits;
  else if (nbytes == 4) *(unsigned *)at = bits;
  else *(unsigned short *)at = bits;
}

__device__ u64 swapped(u64 bits, int nbytes) {
  const u64 low = __byte_perm(bits, 0, 0x0123), high = __byte_perm(bits >> 32, 0, 0x0123);
  return (low << 32 | high) >> (64 - 8 * nbytes);
}

__device__ double widened(u64 bits, const Type &type) {
  if (type.nbytes == 8) return __longlong_as_double(bits);
  const int width = 8 * type.nbytes - 1, places = type.fraction_bits;
  const u64 top = (1ull << (width - places)) - 1, bias = top / 2;
  const u64 exponent = bits >> places & top, fraction = bits & ((1ull << places) - 1);
  u64 wide = (exponent == top ? 0x7ff : exponent - bias + 1023) << 52 | fraction << (52 - places);
  if (!exponent)
    wide = __double_as_longlong(fraction * __longlong_as_double((1024 - bias - places) << 52));
  return __longlong_as_double(bits >> width << 63 | wide);
}

// To the nearest, and ties to even.
__device__ u64 narrowed(double value, const Type &type) {
  const u64 bits = __double_as_longlong(value);
  if (type.nbytes == 8) return bits;
  const int width = 8 * type.nbytes - 1, places = type.fraction_bits;
  const u64 top = (1ull << (width - places)) - 1, sign = bits >> 63 << width;
  const u64 fraction = bits & (2 * QUIET - 1);
  if ((bits & ~SIGN) > INFINITE) return sign | top << places | (fraction | QUIET) >> (52 - places);
  const int exponent = (int)(bits >> 52 & 0x7ff) - 1023 + (int)top / 2;
  const int dropped = min(52 - places + max(1 - exponent, 0), 60);
  const u64 whole = fraction | 2 * QUIET;
  const u64 kept = (whole + (1ull << (dropped - 1)) - 1 + (whole >> dropped & 1)) >> dropped;
  return sign | min(((u64)max(exponent - 1, 0) << places) + kept, top << places);
}

__device__ double rounded(double value, const Type &type) {
  return widened(narrowed(value, type), type);
}

// An integer is rounded once, by the conversion that its target has.
__device__ double as_float(u64 bits, const Plan &plan) {
  if (plan.from.kind == 'f') return widened(bits, plan.from);
  if (plan.from.kind == 'u') return plan.to.nbytes == 8 ? (double)bits : (float)bits;
  const int spare = 64 - 8 * plan.from.nbytes;
  const i64 value = (i64)(bits << spare) >> spare;
  return plan.to.nbytes == 8 ? (double)value : (float)value;
}

__device__ u64 float_of(u64 bits, const Plan &plan, const double *missing) {
  double value = rounded(as_float(bits, plan), plan.to);
  for (int i = 0; i < plan.missing_count; i++)
    if (value == missing[i]) value = __longlong_as_double(INFINITE | QUIET);
  if (plan.scale.type.nbytes && value == value)
    value = rounded(rounded(value * plan.scale.operand, plan.scale.type), plan.to);
  if (plan.offset.type.nbytes && value == value)
    value = rounded(value + plan.offset.operand, plan.offset.type);
  return narrowed(value, plan.to);
}

// blockIdx.x is the box. Its origin has no source if it gets the fill value. Its last axis is of
// the words of an item.
extern "C" __global__ void place(const Plan *plans, const Offsets *origins, const Axis *all_axes,
                                 const Offsets *listed, const double *missing, const u8 *fill) {
  const Plan plan = *plans;
  const Offsets origin = origins[blockIdx.x];
  const Axis *axes = all_axes + blockIdx.x * plan.axis_count;
  const bool converts = plan.from.kind != plan.to.kind || plan.from.nbytes != plan.to.nbytes ||
                        plan.missing_count || plan.scale.type.nbytes || plan.offset.type.nbytes;
  u64 count = 1;
  for (int axis = 0; axis < plan.axis_count; axis++) count *= axes[axis].length;

  for (u64 i = blockIdx.y * blockDim.x + threadIdx.x; i < count; i += gridDim.y * blockDim.x) {
    i64 source = origin.source, target = origin.target;
    u64 rest = i;
    for (const Axis *axis = axes + plan.axis_count; axis-- != axes;) {
      i64 at = 0;
      if (axis->length > 1) at = rest % axis->length, rest /= axis->length;
      const Offsets step = axis->first_listed < 0
                               ? Offsets{at * axis->source_step, at * axis->target_step}
                               : listed[axis->first_listed + at];
      source += step.source, target += step.target;
    }
    if (!origin.source) source = (i64)fill + i % axes[plan.axis_count - 1].length * plan.from.nbytes;

    u64 bits = load((const u8 *)source, plan.from.nbytes);
    if (plan.swaps) bits = swapped(bits, plan.from.nbytes);
    if (converts) bits = plan.to.kind == 'f' ? float_of(bits, plan, missing) : bits != 0;
    store((u8 *)target, plan.to.nbytes, bits);
  }
}
