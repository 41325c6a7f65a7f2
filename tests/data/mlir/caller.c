/* Reads the inputs of two saved kernels from stdin, and writes their results to stdout. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cross/kernel.h"
#include "decode/kernel.h"

enum { THREADS = 3, HEADS = 4, KV_HEADS = 2, CACHED = 2500, DIM = 40, ROWS = 70, KEYS = 45 };

static attnc_decode_call decode;

static void *input(size_t bytes) {
  void *data = malloc(bytes);
  if (fread(data, 1, bytes, stdin) != bytes) exit(1);
  return data;
}

static void *help(void *thread) {
  attnc_decode_work(&decode, (int)(intptr_t)thread);
  return NULL;
}

static void decode_on_threads(void) {
  static float out[HEADS * DIM];
  void *q = input(sizeof out);
  void *k = input(sizeof(float) * KV_HEADS * CACHED * DIM);
  void *v = input(sizeof(float) * KV_HEADS * CACHED * DIM);
  pthread_t helpers[THREADS];
  decode = attnc_decode_dense(q, k, v, out, 1, KV_HEADS, 1, CACHED);
  attnc_decode_begin(&decode, malloc(attnc_decode_scratch_bytes(&decode, THREADS)), THREADS);
  for (intptr_t thread = 0; thread < THREADS; thread++)
    pthread_create(&helpers[thread], NULL, help, (void *)thread);
  for (int thread = 0; thread < THREADS; thread++) pthread_join(helpers[thread], NULL);
  fwrite(out, 1, sizeof out, stdout);
}

static void cross_on_this_thread(void) {
  static uint16_t out[3 * ROWS * 12];
  void *q = input(2 * 3 * ROWS * 24);
  void *k = input(2 * 3 * KEYS * 24);
  void *v = input(2 * 3 * 12 * KEYS);
  void *mask = input(2 * ROWS * KEYS);
  attnc_cross_call call = attnc_cross_dense(q, k, v, mask, out, ROWS, KEYS);
  attnc_cross_run(&call, malloc(attnc_cross_scratch_bytes(&call, 1)));
  fwrite(out, 1, sizeof out, stdout);
}

int main(void) {
  decode_on_threads();
  cross_on_this_thread();
  return 0;
}
