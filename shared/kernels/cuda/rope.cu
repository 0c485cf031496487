// ggml's interleaved M-RoPE: the pairs take turns at time, height and width for as long as their sections last.

// The places in `rope_scaling`, which `Rope::scaling` fills.
enum { FREQUENCY_SCALE, EXTRAPOLATION, RAMP_START, RAMP_SLOPE, ROPE_MAGNITUDE };

// `place` is a row's position in time, and its others follow `rows` apart.
template <class Argument>
__device__ inline float rope_angle(const Argument & a, const int * place, int rows, int pair) {
    const int * sections = a.rope_sections;
    const int sector = pair % (sections[0] + sections[1] + sections[2] + sections[3]), turn = sector % 3;
    const int axis = sector < 3 * (turn == 0 ? sections[0] : turn == 1 ? sections[1] : sections[2]) ? turn : 3;
    const float * scaling = a.rope_scaling;
    const float exempt = scaling[EXTRAPOLATION] * (1 - fminf(1, fmaxf(0, (pair - scaling[RAMP_START]) * scaling[RAMP_SLOPE])));
    const float angle = place[axis * rows] * powf(a.rope_ratio, pair) * fmaf(exempt, 1 - scaling[FREQUENCY_SCALE], scaling[FREQUENCY_SCALE]);
    // The fast sine is accurate only near zero. The two constants sum to 2 pi.
    const float turns = rintf(angle * 0.15915494f);
    return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
}
