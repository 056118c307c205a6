"""A process pool in which each worker keeps a GPU of its own.

Usage: python pool.py WORKERS ITEM...

It works under fork, spawn and forkserver.
"""

import sys
from concurrent.futures import ProcessPoolExecutor

import gpulock


def work(item):
    # Your code goes here. To CUDA, this worker's GPU is device 0.
    return f"{item} ran on GPU {gpulock.current_gpu()}"


def run(function, items, workers):
    # A worker that finds no GPU free waits in the queue, while the others do the work.
    with ProcessPoolExecutor(workers, initializer=gpulock.claim) as pool:
        return list(pool.map(function, items))


if __name__ == "__main__":
    print(*run(work, sys.argv[2:], workers=int(sys.argv[1])), sep="\n")
