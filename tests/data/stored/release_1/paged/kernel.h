/* Attention for x86-64-v3, compiled by attnc from attention. Link with kernel.o.

     attnc_paged_call call = attnc_paged_dense(q, k, v, out, kv_lengths, page_table, size_b, size_h, size_q, size_k, size_page, max_pages);
     void *scratch = malloc(attnc_paged_scratch_bytes(&call, 1));
     attnc_paged_run(&call, scratch);

   Nothing here checks the arguments, or that the processor suits the target. */
#ifndef attnc_paged_H
#define attnc_paged_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every field is 8 bytes. Strides are in bytes, and may be changed except as noted. */
typedef struct attnc_paged_call {
  int64_t header[16]; /* set by attnc_paged_begin */
  const void *q; /* f32[b, h*group, q, d] */
  int64_t q_strides[4]; /* dimension 3 must be contiguous */
  const void *k; /* f32[page, h, slot, d] */
  int64_t k_strides[4]; /* dimension 3 must be contiguous */
  const void *v; /* f32[page, h, slot, v] */
  int64_t v_strides[4]; /* dimension 3 must be contiguous */
  void *out; /* f32[b, h*group, q, v] */
  int64_t out_strides[4]; /* dimension 3 must be contiguous */
  const void *sinks; /* one logit per query head, in the type of sums; or null */
  int64_t sinks_strides[1];
  const void *q_offsets; /* int64, one per batch entry; or null */
  int64_t q_offsets_strides[1];
  const void *kv_lengths; /* int64, one per batch entry; or null */
  int64_t kv_lengths_strides[1];
  const void *page_table; /* i64, of rank 2 */
  int64_t page_table_strides[2];
  int64_t size_b;
  int64_t size_h;
  int64_t size_q;
  int64_t size_k;
  int64_t q_offset;
  int64_t from_end;
  double scale;
  double v_scale;
} attnc_paged_call;

void attnc_paged(int64_t thread, int64_t unused, attnc_paged_call *call);
int64_t attnc_paged_workspace(const attnc_paged_call *call);

/* A call on dense arrays, with the options that the kernel was described with. */
static inline attnc_paged_call attnc_paged_dense(
    const void *q,
    const void *k,
    const void *v,
    void *out,
    const void *kv_lengths,
    const void *page_table,
    int64_t size_b,
    int64_t size_h,
    int64_t size_q,
    int64_t size_k,
    int64_t size_page,
    int64_t max_pages) {
  attnc_paged_call call;
  for (size_t byte = 0; byte < sizeof call; byte++) ((unsigned char *)&call)[byte] = 0;
  call.q = q;
  call.q_strides[3] = (int64_t)4;
  call.q_strides[2] = (int64_t)4 * 8;
  call.q_strides[1] = (int64_t)4 * 8 * size_q;
  call.q_strides[0] = (int64_t)4 * 8 * size_q * size_h * 2;
  call.k = k;
  call.k_strides[3] = (int64_t)4;
  call.k_strides[2] = (int64_t)4 * 8;
  call.k_strides[1] = (int64_t)4 * 8 * 4;
  call.k_strides[0] = (int64_t)4 * 8 * 4 * size_h;
  call.v = v;
  call.v_strides[3] = (int64_t)4;
  call.v_strides[2] = (int64_t)4 * 8;
  call.v_strides[1] = (int64_t)4 * 8 * 4;
  call.v_strides[0] = (int64_t)4 * 8 * 4 * size_h;
  call.out = out;
  call.out_strides[3] = (int64_t)4;
  call.out_strides[2] = (int64_t)4 * 8;
  call.out_strides[1] = (int64_t)4 * 8 * size_q;
  call.out_strides[0] = (int64_t)4 * 8 * size_q * size_h * 2;
  call.kv_lengths = kv_lengths;
  call.kv_lengths_strides[0] = (int64_t)8;
  call.page_table = page_table;
  call.page_table_strides[1] = (int64_t)8;
  call.page_table_strides[0] = (int64_t)8 * max_pages;
  call.size_b = size_b;
  call.size_h = size_h;
  call.size_q = size_q;
  call.size_k = size_k;
  call.q_offset = 0;
  call.from_end = 1;
  call.scale = 0.3535533905932738;
  call.v_scale = 1.0;
  (void)size_page;
  return call;
}

/* The scratch memory that this call needs on so many threads. It may have any alignment. */
static inline size_t attnc_paged_scratch_bytes(const attnc_paged_call *call, int threads) {
  attnc_paged_call planned = *call;
  return 64 + (size_t)threads * 29120 + (size_t)attnc_paged_workspace(&planned);
}

/* Call this before each run. Then let each thread call attnc_paged_work with its own number. */
static inline void attnc_paged_begin(attnc_paged_call *call, void *scratch, int threads) {
  const int64_t arenas = (int64_t)(((uintptr_t)scratch + 63) & ~(uintptr_t)63);
  call->header[0] = call->header[1] = call->header[5] = 0;
  call->header[2] = arenas;
  call->header[3] = 29120;
  call->header[4] = arenas + (int64_t)threads * 29120;
}

/* Returns when the whole result is written, however few of the threads have come. */
static inline void attnc_paged_work(attnc_paged_call *call, int thread) {
  attnc_paged(thread, 0, call);
}

/* All of the work, on the calling thread. */
static inline void attnc_paged_run(attnc_paged_call *call, void *scratch) {
  attnc_paged_begin(call, scratch, 1);
  attnc_paged_work(call, 0);
}

#ifdef __cplusplus
}
#endif

#endif
