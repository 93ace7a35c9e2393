/* The part of runtime.c that works out a call's sizes, and the table of its steps. Python and the C
 * interface both call it, with a script that sizing.py has written. */

/* As in sizing.py. */
enum { NUMBER, ADD, MULTIPLY, DIVIDE, REMAINDER, LEAST, MUST_BE_ZERO, MUST_NOT_BE_NEGATIVE };
enum { TOO_LARGE = -1 };

/* Gives 0 and the value of one operation, or else the fault. Quotients round down. */
static int operate(const int64_t *operation, const int64_t *values, int64_t *value) {
    int64_t code = operation[0], left = code == NUMBER ? operation[1] : values[operation[1]];
    *value = left;
    if (code == NUMBER) return 0;
    if (code == MUST_BE_ZERO) return left ? operation[2] : 0;
    if (code == MUST_NOT_BE_NEGATIVE) return left < 0 ? operation[2] : 0;
    int64_t right = values[operation[2]];
    if (code == ADD) return __builtin_add_overflow(left, right, value) ? TOO_LARGE : 0;
    if (code == MULTIPLY) return __builtin_mul_overflow(left, right, value) ? TOO_LARGE : 0;
    if (code == LEAST) return *value = left < right ? left : right, 0;
    if (!right || left == INT64_MIN) return TOO_LARGE;
    int64_t rest = left % right, borrow = rest && (rest < 0) != (right < 0);
    *value = code == DIVIDE ? left / right - borrow : rest + borrow * right;
    return 0;
}

/* `values` starts with the extents of the inputs, and gets one more value for each operation. `table`
 * gets the calls that are made at these sizes, as `nltsp_steps` takes them. Gives 0, or the number of
 * the first test that fails, or TOO_LARGE. */
int nltsp_size(const int64_t *script, void *const *kernels, int64_t *values, intptr_t *table) {
    int64_t *value = values + *script++;
    for (int64_t count = *script++; count--; script += 3) {
        int fault = operate(script, values, value++);
        if (fault) return fault;
    }
    for (int64_t count = *script++; count--;) {
        bool is_made = true;
        for (int64_t tests = *script++; tests--;) is_made &= values[*script++] >= 0;
        int64_t kernel = *script++, arguments = *script++;
        if (is_made) {
            *table++ = (intptr_t)kernels[kernel], *table++ = arguments;
            for (int64_t at = 0; at < arguments; at++)
                *table++ = script[2 * at], *table++ = values[script[2 * at + 1]];
        }
        script += 2 * arguments;
    }
    *table = 0;
    return 0;
}
