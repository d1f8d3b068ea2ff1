"""The programs of `programs.tc` as the loops that one would give to Numba. Each updates its arguments."""

import math

import numpy as np


def jacobi_1d(u, v, steps):
    for _ in range(2 * steps):
        for x in range(len(u) - 2):
            v[x + 1] = (u[x] + u[x + 1] + u[x + 2]) * (1 / 3)
        u, v = v, u


def jacobi_2d(u, v, steps):
    inner = len(u) - 2
    for _ in range(2 * steps):
        for y in range(inner):
            up, row, down, out = u[y], u[y + 1], u[y + 2], v[y + 1]
            for x in range(inner):
                out[x + 1] = (up[x + 1] + row[x] + row[x + 1] + row[x + 2] + down[x + 1]) * 0.2
        u, v = v, u


def heat_3d(u, v, steps):
    inner = len(u) - 2
    for _ in range(2 * steps):
        for z in range(1, inner + 1):
            for y in range(1, inner + 1):
                front, back, up, down, row, out = u[z - 1, y], u[z + 1, y], u[z, y - 1], u[z, y + 1], u[z, y], v[z, y]
                for x in range(inner):
                    around = front[x + 1] + back[x + 1] + up[x + 1] + down[x + 1] + row[x] + row[x + 2]
                    out[x + 1] = 0.25 * row[x + 1] + 0.125 * around
        u, v = v, u


def fdtd_2d(ex, ey, hz, drive):
    height, width = hz.shape
    for level in drive:
        ey[0] = level
        for y in range(height - 1):
            for x in range(width):
                ey[y + 1, x] -= 0.5 * (hz[y + 1, x] - hz[y, x])
        for y in range(height):
            for x in range(width - 1):
                ex[y, x + 1] -= 0.5 * (hz[y, x + 1] - hz[y, x])
        for y in range(height - 1):
            for x in range(width - 1):
                hz[y, x] -= 0.7 * (ex[y, x + 1] - ex[y, x] + ey[y + 1, x] - ey[y, x])


def seidel_2d(u, steps):
    inner = len(u) - 2
    for _ in range(steps):
        for y in range(inner):
            up, row, down = u[y], u[y + 1], u[y + 2]
            for x in range(inner):
                upper = up[x] + up[x + 1] + up[x + 2] + row[x] + row[x + 1] + row[x + 2]
                row[x + 1] = (upper + down[x] + down[x + 1] + down[x + 2]) / 9


def adi(u, v, steps):
    n = len(u)
    p, q = np.zeros((n, n)), np.zeros((n, n))
    for _ in range(steps):
        q[0] = v[0]
        for y in range(1, n - 1):
            for x in range(n - 2):
                pivot = 3 - p[y - 1, x + 1]
                p[y, x + 1] = 1 / pivot
                q[y, x + 1] = (u[y, x] - u[y, x + 1] + u[y, x + 2] + q[y - 1, x + 1]) / pivot
        for y in range(n - 2, 0, -1):
            for x in range(n - 2):
                v[y, x + 1] = q[y, x + 1] + p[y, x + 1] * v[y + 1, x + 1]
        q[:, 0] = u[:, 0]
        for y in range(1, n - 1):
            for x in range(1, n - 1):
                pivot = 3 - p[y, x - 1]
                p[y, x] = 1 / pivot
                q[y, x] = (v[y - 1, x] - v[y, x] + v[y + 1, x] + q[y, x - 1]) / pivot
            for x in range(n - 2, 0, -1):
                u[y, x] = q[y, x] + p[y, x] * u[y, x + 1]


def trisolv(lower, b):
    for i in range(len(b)):
        known = 0.0
        for j in range(i):
            known += lower[i, j] * b[j]
        b[i] = (b[i] - known) / lower[i, i]


def lu(a):
    for k in range(len(a)):
        top = a[k, k + 1 :]
        for i in range(k + 1, len(a)):
            a[i, k] /= a[k, k]
            factor, row = a[i, k], a[i, k + 1 :]
            for j in range(len(row)):
                row[j] -= factor * top[j]


def ludcmp(a, b):
    n = len(a)
    for k in range(n):
        top = a[k, k + 1 :]
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            factor, row = a[i, k], a[i, k + 1 :]
            for j in range(len(row)):
                row[j] -= factor * top[j]
    for i in range(n):
        for j in range(i):
            b[i] -= a[i, j] * b[j]
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            b[i] -= a[i, j] * b[j]
        b[i] /= a[i, i]


def cholesky(a):
    for j in range(len(a)):
        root = 0.0
        for i in range(j, len(a)):
            known = 0.0
            for k in range(j):
                known += a[i, k] * a[j, k]
            root = math.sqrt(a[j, j] - known) if i == j else root
            a[i, j] = (a[i, j] - known) / root


def gramschmidt(a, r):
    for k in range(a.shape[1]):
        r[k, k] = math.sqrt((a[:, k] * a[:, k]).sum())
        a[:, k] /= r[k, k]
        along = r[k, k + 1 :]
        along[:] = 0
        for m in range(len(a)):
            unit, row = a[m, k], a[m, k + 1 :]
            for n in range(len(row)):
                along[n] += unit * row[n]
        for m in range(len(a)):
            unit, row = a[m, k], a[m, k + 1 :]
            for n in range(len(row)):
                row[n] -= unit * along[n]


def durbin(r, y):
    error, new = 1.0, np.empty_like(y)
    for k in range(len(r)):
        known = 0.0
        for i in range(k):
            known += r[k - 1 - i] * y[i]
        reflection = -(r[k] + known) / error
        for i in range(k):
            new[i] = y[i] + reflection * y[k - 1 - i]
        for i in range(k):
            y[i] = new[i]
        y[k] = reflection
        error *= 1 - reflection * reflection


def floyd_warshall(d):
    for k in range(len(d)):
        onward = d[k].copy()
        for i in range(len(d)):
            first, row = d[i, k], d[i]
            for j in range(len(d)):
                row[j] = min(row[j], np.int32(first + onward[j]))


def nussinov(base, s):
    for i in range(len(base) - 2, -1, -1):
        for j in range(i + 1, len(base)):
            best = s[i + 1, j - 1] + (j > i + 1 and base[i] + base[j] == 3)
            for k in range(i, j):
                best = max(best, s[i, k] + s[k + 1, j])
            s[i, j] = best
