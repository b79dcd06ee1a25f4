// The kernels of `optimizer.py`.

enum { RATE, KEEP, CLIP, L2, FORGET1, FORGET2, EPS };

KERNEL(clip, Floats factors, Floats gradients, double limit) {
    EACH_BLOCK(only, 1) {
        double squares = 0;
        EACH_IN_BLOCK(i, gradients.size) squares += (double)gradients[i] * gradients[i];
        double length = sqrt(block_sum(squares));
        if (!threadIdx.x) factors[CLIP] = length > limit ? limit / length : 1.0;
    }
}

KERNEL(sgd, Floats weights, Floats gradients, Floats factors) {
    float rate = factors[RATE], scale = factors[CLIP], l2 = factors[L2];
    EACH(i, weights.size) weights[i] -= rate * (scale * gradients[i] + l2 * weights[i]);
}

KERNEL(adam, Floats weights, Floats gradients, Floats means, Floats squares, Floats factors) {
    float rate = factors[RATE], keep = factors[KEEP], scale = factors[CLIP], l2 = factors[L2];
    float forget1 = factors[FORGET1], forget2 = factors[FORGET2], eps = factors[EPS];
    EACH(i, weights.size) {
        float gradient = scale * gradients[i] + l2 * weights[i];
        float mean = means[i] += forget1 * (gradient - means[i]);
        float square = squares[i] += forget2 * (gradient * gradient - squares[i]);
        weights[i] = keep * weights[i] - rate * mean / (sqrtf(square) + eps);
    }
}
