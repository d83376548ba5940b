"""Ways to compute `m` from the sampled values `a`, `b` and `c`. Each is a few lines of code."""

HELPERS = """
TABLE = np.array([1.0, -2.0, 0.5])
LIST = [1.0, -2.0, 0.5]
MATRIX = np.array([[1.0, 2.0], [-0.5, 0.25]])

def helper(x, scale=2):
    return scale * math.tanh(x)

def clipped(x):
    return 1.0 if x > 1 else x

def opaque(x, y):
    return json.loads(json.dumps([x, y]))[0], np.array([y, 2 * y])

class Scaler:
    def apply(self, x):
        return 3 * x

    def unseen(self, x):
        return math.atan(x)
"""

TRACED = [
    "m = a + 2 * b - c / 3",
    "m = 1e-38 * a",
    "m = -a ** 2 + abs(b) % 2 + c // 1.5",
    "m = math.exp(-abs(a)) + math.log(1 + b * b, 2) + math.sqrt(abs(c))",
    "m = exp(-abs(a)) + math.hypot(a, b) + math.floor(c) + math.erf(a)",
    "m = float(a) + int(b) + round(c) + round(a, 1)",
    "m = max(a, 0) + min([a, b, c])",
    "m = a if b > 4 else c",
    "m = a if 0 < b < 1 or c > 2 else 0",
    "m = (a > 0) + (b > 0) - (c > 0)",
    "m = 2 ** (int(a > 0) - 2) + ~int(b > 0)",
    "m = 1 / a if abs(a) > 0.1 else math.log(abs(b) + 1)",
    "m = math.log(a) if a > 0 else b",
    "m = TABLE[int(a > 0) + int(b > 0)]",
    "m = LIST[-int(a > 0)] + [b, c][int(a > 1)]",
    "m = {True: a, False: b}[c > 0]",
    "m = [a, b, c][np.argmax([a, b, 0])]",
    "m = sum(a * k for k in range(int(b > 0) + 2))",
    "m = a if (b > 0) is True else c",
    "m = a if isinstance(b, float) else c",
    "m = helper(a) + clipped(b) + Scaler().apply(c)",
    "import math as local\nm = local.cos(a)",
    "m = np.where(a > 0, b, c) + np.clip(a, -1, 1)",
    "m = np.array([a, b, 1]).sum() + np.mean([a, c]) + np.std(np.stack([a, b, c]), ddof=1)",
    "m = np.stack([a, b])[0]",
    "m = (MATRIX @ np.array([a, b]))[1] + np.dot([a, b], [c, 1]) + np.outer([a, b], [c, 2])[1, 0]",
    "m = (np.array([[a, b], [c, 1]]) @ MATRIX).T[0, 1] + np.trace(np.diag([a, b]))",
    "m = np.linalg.solve(np.array([[2 + a * a, 1], [1, 2]]), np.array([b, c]))[0]",
    "m = np.linalg.norm([a, b]) + np.linalg.det([[a, b], [1, c]])",
    "v = np.zeros(3)\nv[1] = a\nv[2:] += b\nm = np.cumsum(v)[-1]",
    "v = np.zeros((2, 2))\nrow = v[1]\nrow[0] = a\nv.T[1] = b, c\nm = v.sum(axis=1)[1]",
    "v = np.zeros(2, dtype=int)\nv[0] = a\nw = v\nw += 1\nm = v[0]",
    "v = np.array([a, b])\nw = v.copy()\nw[0] = c\nm = v[0] - w[0]",
    "v = np.array([a, b, c])\nv[v < 0] = 0\nv[int(a > b)] = 5\nm = v.mean()",
    "v = np.full((2, 3), a) * np.arange(3)\nm = v[:, int(b > 0)].max() + v[int(c > 0), 2]",
    "m = np.sort([a, b, c])[1] + np.median([a, b, 0]) + np.quantile([a, b, c], [0.2, 0.7])[1]",
    "m = np.diff(np.concatenate([[a], np.array([b, c])]))[1] + np.roll([a, b], 1)[0]",
    "m = np.diff([a, b], prepend=0, append=c) @ [1, 2, 4] + np.diff([1, 3], 2, 0, [a, b])[0]",
    "m = np.diff(np.array([[a, b], [c, 1]]), axis=0, append=2).prod()",
    "m = np.interp(a, [-1, 0, 1], [3, 0, 2]) + np.interp(0.3, [0, 1], np.array([b, c]))",
    "m = np.convolve(np.array([a, b, c]), [0.5, 0.25], 'same')[1] + np.polyval([a, b], 2.0)",
    "m = np.linspace(a, b, 5)[1] + np.einsum('i,ij->j', [a, c], MATRIX)[0]",
    "m = np.pad(np.array([a, b]), 1)[1:].prod() + np.searchsorted([0, 1], c)",
    "m = special.expit(a) + special.softmax([a, b])[0] + special.logsumexp([b, c])",
    "m = stats.norm.cdf(a, b, 2) + np.average([a, b], weights=[1, 3])",
    "x, y = np.array([a, b]).tolist()\nm = x * y + np.float64(c).item()",
    "m = yield call(helper, a)",
    "assert a < 1e9\nm = a",
    "print(a)\nm = b",
]

OPAQUE = [
    "m = (yield call(opaque, a, b))[1][1]",
    "m = yield call(clipped, a)",
    "m = yield call(lambda a=a, b=b: opaque(a, b)[0] if a < 4 else b)",
]

UNTRACED = [
    "m = json.loads(json.dumps(a))",
    "m = b if float(f'{a:.3f}') > 4 else c",
    "m = Scaler().unseen(a)",
    "m = len(np.unique(np.round([a, b, c])))",
    "v = np.array([a, b, c])\nm = v[v > 0].sum()",
    "try:\n    m = math.log(a + 6)\nexcept ValueError:\n    m = b",
    "m = a\nwhile abs(m) > 0.01:\n    m = m / 2",
    "m = a if type(b) is float else c",
    "m = sum(range(int(abs(a)))) / 100",
]

# For the rest, `a` is a site of its own with the law N(0, 2). Each condition holds for about one
# row in 10,000: in either tail, or in a narrow window.
RARE = ["a > 7.44", "a < -7.44", "abs(a) < 2.5e-4", "-2.5e-4 < a < 2.5e-4", "a * a > 60.5"]

IN_A_RARE_BRANCH = [
    "m = b + 100",
    "m = 1 / (b > 0) + c",
    "m = math.sqrt(b) > 1",
    "m = int(1e19 * (2 + b * b)) % 1000",
    "m = TABLE[int(b > 0) + 2]",
    "raise ValueError",
]

RAISING = [
    "m = (math.log(a + 7.44) > 0) + b",
    "m = 10 // int(abs(a) * 4000) % 3 + c",
    "m = math.atan(math.exp(95.4 * a)) + b",
    "m = min(1 / math.ceil(a + 7.44), 2) + b",
    "m = (math.acos(a / 6) > 1) * c",
    "m = (10.0 ** (50 * a) > b) + 0",
    "m = (LIST[int(a / 2.2)] > 0) + c",
    "m = math.gamma(max(round(a) + 6, 0)) > b",
]
