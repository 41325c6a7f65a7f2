alias pair = vec2<u32>; // a 64-bit integer, lower word first

struct Parameters {
  q_address: pair,
  q_stride0: pair,
  q_stride1: pair,
  q_stride2: pair,
  k_address: pair,
  k_stride0: pair,
  k_stride1: pair,
  k_stride2: pair,
  v_address: pair,
  v_stride0: pair,
  v_stride1: pair,
  v_stride2: pair,
  out_address: pair,
  out_stride0: pair,
  out_stride1: pair,
  out_stride2: pair,
  sinks_address: pair,
  sinks_stride0: pair,
  q_offsets_address: pair,
  q_offsets_stride0: pair,
  kv_lengths_address: pair,
  kv_lengths_stride0: pair,
  size_h_value: pair,
  size_q_value: pair,
  size_k_value: pair,
  q_offset_value: pair,
  from_end_value: pair,
  right_value: pair,
  left_value: pair,
  scale_value: pair,
  v_scale_value: pair,
  first_item_value: pair,
}

@group(0) @binding(0) var<uniform> parameters: Parameters;
@group(0) @binding(1) var<storage, read_write> status: atomic<u32>;
@group(0) @binding(2) var<storage, read> tensor_q: array<vec2<u32>>; // holds q
@group(0) @binding(3) var<storage, read> tensor_k: array<vec2<u32>>; // holds k
@group(0) @binding(4) var<storage, read> tensor_v: array<vec2<u32>>; // holds v
@group(0) @binding(5) var<storage, read_write> tensor_out: array<atomic<u32>>; // holds out
@group(0) @binding(6) var<storage, read> tensor_sinks: array<u32>; // holds sinks
@group(0) @binding(7) var<storage, read> tensor_q_offsets: array<vec2<u32>>; // holds q_offsets
@group(0) @binding(8) var<storage, read> tensor_kv_lengths: array<vec2<u32>>; // holds kv_lengths
var<workgroup> shared7_q: array<vec4<f32>, 16>;
var<workgroup> shared8_k: array<vec4<f32>, 23>;
var<workgroup> shared9_max_parts: array<f32, 16>;
var<workgroup> shared10_add_parts: array<f32, 16>;
var<workgroup> shared11_weights: array<vec4<f32>, 16>;
var<workgroup> shared12_v: array<vec4<f32>, 16>;

fn extend(a: i32) -> pair { return pair(u32(a), u32(a >> 31u)); }

fn add64(a: pair, b: pair) -> pair {
  let low = a.x + b.x;
  return pair(low, a.y + b.y + u32(low < a.x));
}

fn sub64(a: pair, b: pair) -> pair { return pair(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn mul64(a: pair, b: pair) -> pair {
  let low = (a.x & 0xffffu) * (b.x & 0xffffu);
  let left = (a.x >> 16u) * (b.x & 0xffffu) + (low >> 16u);
  let right = (a.x & 0xffffu) * (b.x >> 16u) + (left & 0xffffu);
  let carry = (a.x >> 16u) * (b.x >> 16u) + (left >> 16u) + (right >> 16u);
  return pair(a.x * b.x, carry + a.x * b.y + a.y * b.x);
}

fn lt_i64(a: pair, b: pair) -> bool { return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y); }

fn shr_u64(a: pair, n: u32) -> pair {
  let near = pair((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
  return select(near, pair(a.y >> (n & 31u), 0u), n >= 32u);
}

fn shr_i64(a: pair, n: u32) -> pair {
  let signs = pair(u32(i32(a.y) >> 31u));
  return shr_u64(a ^ signs, n) ^ signs;
}

@compute @workgroup_size(8)
fn attnc_attend(
  @builtin(workgroup_id) group: vec3<u32>,
  @builtin(num_workgroups) groups: vec3<u32>,
  @builtin(local_invocation_index) thread: u32,
) {
  let item = i32(parameters.first_item_value.x + group.x);
  let v1_kv_lengths = parameters.kv_lengths_address.x;
  let v2_q_offsets = parameters.q_offsets_address.x;
  let v3_q = parameters.q_address.x;
  let v4_k = parameters.k_address.x;
  let v5_v = parameters.v_address.x;
  let v6_sinks = parameters.sinks_address.x;
  let v7_out = parameters.out_address.x;
  let v8_size_q = parameters.size_q_value;
  let v9_size_k = parameters.size_k_value;
  let v10_q_offset = parameters.q_offset_value;
  let v11_from_end = any(parameters.from_end_value != pair());
  let v12_right = parameters.right_value;
  let v13_left = parameters.left_value;
  let v14_scale = bitcast<f32>(parameters.scale_value.x);
  let v15 = bitcast<u32>(v14_scale);
  let v16 = v15 & 2147483647u;
  let v17 = 2139095040u <= v16;
  let v18 = min(v16, 2105540608u);
  let v19 = select(v18, 2122317824u, v17);
  let v20 = v15 & 2147483648u;
  let v21 = v20 | v19;
  let v22_scale = bitcast<f32>(v21);
  let v23_v_scale = bitcast<f32>(parameters.v_scale_value.x);
  let v24 = bitcast<u32>(v23_v_scale);
  let v25 = v24 & 2147483647u;
  let v26 = 2139095040u <= v25;
  let v27 = min(v25, 2105540608u);
  let v28 = select(v27, 2122317824u, v26);
  let v29 = v24 & 2147483648u;
  let v30 = v29 | v28;
  let v31_v_scale = bitcast<f32>(v30);
  let v32 = add64(v8_size_q, extend(7i));
  let v33 = shr_i64(v32, extend(3i).x);
  let v34 = any(parameters.kv_lengths_address != pair());
  let v35 = any(parameters.q_offsets_address != pair());
  let v36 = any(parameters.sinks_address != pair());
  let v37 = i32(parameters.q_address.x);
  let v38 = i32(parameters.q_stride0.x);
  let v39 = i32(parameters.q_stride1.x);
  let v40 = i32(parameters.k_address.x);
  let v41 = i32(parameters.k_stride0.x);
  let v42 = i32(parameters.k_stride1.x);
  let v43 = i32(parameters.v_address.x);
  let v44 = i32(parameters.v_stride0.x);
  let v45 = i32(parameters.v_stride1.x);
  let v46 = i32(parameters.out_address.x);
  let v47 = i32(parameters.out_stride0.x);
  let v48 = i32(parameters.out_stride1.x);
  let v49 = i32(v13_left.x);
  let v50 = i32(v12_right.x);
  let v51 = i32(thread) >> (u32(1i) & 31u);
  let v52 = v51 & 3i;
  let v53 = i32(thread) & 1i;
  let v54 = v53 * 4i;
  let v55 = item;
  let v56 = i32(v33.x);
  let v57 = v56 == 0i;
  let v58 = v56 == i32(-1);
  let v59 = v57 | v58;
  let v60 = select(v56, 1i, v59);
  let v61 = v55 / v60;
  let v62 = v61 * v60;
  let v63 = v55 - v62;
  let v64 = v63 != 0i;
  let v65 = v63 ^ v60;
  let v66 = v65 < 0i;
  let v67 = v64 & v66;
  let v68 = i32(v67);
  let v69 = v61 - v68;
  let v70 = -v55;
  let v71 = select(v69, v70, v58);
  let v72 = select(v71, 0i, v57);
  let v73 = v72;
  let v74 = v72 * v56;
  let v75 = v55 - v74;
  let v76 = select(v75, 0i, v57);
  let v77 = v76;
  let v78 = sub64(v33, extend(v77));
  let v79 = sub64(v78, extend(1i));
  let v80 = mul64(v79, extend(8i));
  let v81 = mul64(v78, extend(8i));
  var v82 = pair();
  if v34 {
    let v83 = v1_kv_lengths + u32(0i);
    let v84 = tensor_kv_lengths[v83 >> 3u];
    v82 = pair(v84.x, v84.y);
  }
  else {
    v82 = v9_size_k;
  }
  var v85 = pair();
  if v35 {
    let v86 = v2_q_offsets + u32(0i);
    let v87 = tensor_q_offsets[v86 >> 3u];
    v85 = pair(v87.x, v87.y);
  }
  else {
    v85 = v10_q_offset;
  }
  let v88 = sub64(v82, v8_size_q);
  let v89 = select(v85, v88, v11_from_end);
  let v90 = select(v81, v8_size_q, lt_i64(v8_size_q, v81));
  let v91 = sub64(v90, v80);
  let v92 = lt_i64(extend(0i), v91);
  let v93 = add64(v80, v89);
  let v94 = add64(v91, v80);
  let v95 = sub64(v94, extend(1i));
  let v96 = add64(v95, v89);
  let v97 = add64(v96, v12_right);
  let v98 = add64(v97, extend(1i));
  let v99 = select(extend(0i), v98, lt_i64(extend(0i), v98));
  let v100 = select(v99, v82, lt_i64(v82, v99));
  let v101 = sub64(v93, v13_left);
  let v102 = select(extend(0i), v101, lt_i64(extend(0i), v101));
  let v103 = select(v102, v100, lt_i64(v100, v102));
  let v104 = i32(v91.x) - 1i;
  let v105 = i32(v80.x) + v104;
  let v106 = v105 + i32(v89.x);
  let v107 = i32(v93.x);
  let v108 = v106;
  let v109 = v108 - v49;
  let v110 = v107 + v50;
  let v111 = lt_i64(v103, v100);
  let v112 = i32(v103.x) & 7i;
  let v113 = sub64(v103, extend(v112));
  let v114 = select(v100, v113, v111);
  if v92 {
    let v115 = v37 | v38;
    let v116 = v115 | v39;
    let v117 = v116;
    let v118 = v117 & 7i;
    let v119 = v118 == 0i;
    var v120 = 0i;
    if v120 < 16i {
      loop {
        let v121 = v120;
        let v122 = v121;
        let v123 = i32(thread) + v122;
        let v124 = v123 >> (u32(1i) & 31u);
        let v125 = v124 * 2i;
        let v126 = v123 - v125;
        let v127 = v126 * 4i;
        var v128 = u32();
        var v129 = u32();
        var v130 = u32();
        var v131 = u32();
        if v119 {
          let v132 = i32(v91.x);
          let v133 = v124 < v132;
          let v134 = v38 * v73;
          let v135 = v39 * i32(v80.x);
          let v136 = v134 + v135;
          let v137 = v124;
          let v138 = v39 * v137;
          let v139 = v127;
          let v140 = 2i * v139;
          let v141 = v138 + v140;
          let v142 = v136 + v141;
          let v143 = v3_q + u32(v142);
          var v144 = u32();
          var v145 = u32();
          if v133 {
            let v146 = tensor_q[v143 >> 3u];
            v144 = v146.x;
            v145 = v146.y;
          }
          v128 = extractBits(v144, 0u, 16u);
          v129 = extractBits(v144, 16u, 16u);
          v130 = extractBits(v145, 0u, 16u);
          v131 = extractBits(v145, 16u, 16u);
        }
        else {
          let v147 = i32(v91.x);
          let v148 = v124 < v147;
          let v149 = v38 * v73;
          let v150 = v39 * i32(v80.x);
          let v151 = v149 + v150;
          let v152 = v124;
          let v153 = v39 * v152;
          let v154 = v127;
          let v155 = 2i * v154;
          let v156 = v153 + v155;
          let v157 = v151 + v156;
          let v158 = v3_q + u32(v157);
          var v159 = u32();
          if v148 {
            let v160 = tensor_q[v158 >> 3u][(v158 / 4u) & 1u];
            v159 = v160;
          }
          let v161 = v159 >> ((v158 & 3u) * 8u);
          let v162 = v151 + 2i;
          let v163 = v162 + v156;
          let v164 = v3_q + u32(v163);
          var v165 = u32();
          if v148 {
            let v166 = tensor_q[v164 >> 3u][(v164 / 4u) & 1u];
            v165 = v166;
          }
          let v167 = v165 >> ((v164 & 3u) * 8u);
          let v168 = v151 + 4i;
          let v169 = v168 + v156;
          let v170 = v3_q + u32(v169);
          var v171 = u32();
          if v148 {
            let v172 = tensor_q[v170 >> 3u][(v170 / 4u) & 1u];
            v171 = v172;
          }
          let v173 = v171 >> ((v170 & 3u) * 8u);
          let v174 = v151 + 6i;
          let v175 = v174 + v156;
          let v176 = v3_q + u32(v175);
          var v177 = u32();
          if v148 {
            let v178 = tensor_q[v176 >> 3u][(v176 / 4u) & 1u];
            v177 = v178;
          }
          let v179 = v177 >> ((v176 & 3u) * 8u);
          v128 = extractBits(v161, 0u, 16u);
          v129 = extractBits(v167, 0u, 16u);
          v130 = extractBits(v173, 0u, 16u);
          v131 = extractBits(v179, 0u, 16u);
        }
        let v180 = v128;
        let v181 = v180 & 32767u;
        let v182 = v181 << (13u & 31u);
        let v183 = v182 + 939524096u;
        let v184 = i32(v181);
        let v185 = f32(v184);
        let v186 = v185 * 5.9604645e-08f;
        let v187 = bitcast<u32>(v186);
        let v188 = v181 < 1024u;
        let v189 = v181 < 31744u;
        let v190 = v183 | 2139095040u;
        let v191 = select(v190, v183, v189);
        let v192 = select(v191, v187, v188);
        let v193 = v180 & 32768u;
        let v194 = v193 << (16u & 31u);
        let v195 = v192 | v194;
        let v196 = bitcast<f32>(v195);
        let v197 = v129;
        let v198 = v197 & 32767u;
        let v199 = v198 << (13u & 31u);
        let v200 = v199 + 939524096u;
        let v201 = i32(v198);
        let v202 = f32(v201);
        let v203 = v202 * 5.9604645e-08f;
        let v204 = bitcast<u32>(v203);
        let v205 = v198 < 1024u;
        let v206 = v198 < 31744u;
        let v207 = v200 | 2139095040u;
        let v208 = select(v207, v200, v206);
        let v209 = select(v208, v204, v205);
        let v210 = v197 & 32768u;
        let v211 = v210 << (16u & 31u);
        let v212 = v209 | v211;
        let v213 = bitcast<f32>(v212);
        let v214 = v130;
        let v215 = v214 & 32767u;
        let v216 = v215 << (13u & 31u);
        let v217 = v216 + 939524096u;
        let v218 = i32(v215);
        let v219 = f32(v218);
        let v220 = v219 * 5.9604645e-08f;
        let v221 = bitcast<u32>(v220);
        let v222 = v215 < 1024u;
        let v223 = v215 < 31744u;
        let v224 = v217 | 2139095040u;
        let v225 = select(v224, v217, v223);
        let v226 = select(v225, v221, v222);
        let v227 = v214 & 32768u;
        let v228 = v227 << (16u & 31u);
        let v229 = v226 | v228;
        let v230 = bitcast<f32>(v229);
        let v231 = v131;
        let v232 = v231 & 32767u;
        let v233 = v232 << (13u & 31u);
        let v234 = v233 + 939524096u;
        let v235 = i32(v232);
        let v236 = f32(v235);
        let v237 = v236 * 5.9604645e-08f;
        let v238 = bitcast<u32>(v237);
        let v239 = v232 < 1024u;
        let v240 = v232 < 31744u;
        let v241 = v234 | 2139095040u;
        let v242 = select(v241, v234, v240);
        let v243 = select(v242, v238, v239);
        let v244 = v231 & 32768u;
        let v245 = v244 << (16u & 31u);
        let v246 = v243 | v245;
        let v247 = bitcast<f32>(v246);
        let v248 = v124 * 32i;
        let v249 = v127 * 4i;
        let v250 = v248 + v249;
        let v251 = u32(v250);
        shared7_q[v251 >> 4u] = vec4<f32>(v196, v213, v230, v247);
        continuing { v120 = v120 + 8i; break if !(v120 < 16i); }
      }
    }
    workgroupBarrier();
    var v252 = v114;
    var v253 = (-8.507059e+37f);
    var v254 = (-8.507059e+37f);
    var v255 = 0.0f;
    var v256 = 0.0f;
    var v257 = 0.0f;
    var v258 = 0.0f;
    var v259 = 0.0f;
    var v260 = 0.0f;
    var v261 = 0.0f;
    var v262 = 0.0f;
    var v263 = 0.0f;
    var v264 = 0.0f;
    if lt_i64(v252, v100) {
      loop {
        let v265 = v252;
        let v266 = v253;
        let v267 = v254;
        let v268 = v255;
        let v269 = v256;
        let v270 = v257;
        let v271 = v258;
        let v272 = v259;
        let v273 = v260;
        let v274 = v261;
        let v275 = v262;
        let v276 = v263;
        let v277 = v264;
        let v278 = i32((select(v265, v103, lt_i64(v265, v103))).x);
        let v279 = add64(v265, extend(8i));
        let v280 = i32((select(v100, v279, lt_i64(v279, v100))).x);
        let v281 = v280 - v278;
        let v282 = v281 - 1i;
        let v283 = v278 + v282;
        let v284 = v278;
        let v285 = v283;
        let v286 = v109 <= v284;
        let v287 = v285 <= v110;
        let v288 = v286 & v287;
        let v289 = !v288;
        let v290 = v40 | v41;
        let v291 = v290 | v42;
        let v292 = v291;
        let v293 = v292 & 7i;
        let v294 = v293 == 0i;
        var v295 = 0i;
        if v295 < 16i {
          loop {
            let v296 = v295;
            let v297 = v296;
            let v298 = i32(thread) + v297;
            let v299 = v298 >> (u32(1i) & 31u);
            let v300 = v299 * 2i;
            let v301 = v298 - v300;
            let v302 = v301 * 4i;
            var v303 = u32();
            var v304 = u32();
            var v305 = u32();
            var v306 = u32();
            if v294 {
              let v307 = v281;
              let v308 = v299 < v307;
              let v309 = v41 * v73;
              let v310 = v42 * v278;
              let v311 = v309 + v310;
              let v312 = v299;
              let v313 = v42 * v312;
              let v314 = v302;
              let v315 = 2i * v314;
              let v316 = v313 + v315;
              let v317 = v311 + v316;
              let v318 = v4_k + u32(v317);
              var v319 = u32();
              var v320 = u32();
              if v308 {
                let v321 = tensor_k[v318 >> 3u];
                v319 = v321.x;
                v320 = v321.y;
              }
              v303 = extractBits(v319, 0u, 16u);
              v304 = extractBits(v319, 16u, 16u);
              v305 = extractBits(v320, 0u, 16u);
              v306 = extractBits(v320, 16u, 16u);
            }
            else {
              let v322 = v281;
              let v323 = v299 < v322;
              let v324 = v41 * v73;
              let v325 = v42 * v278;
              let v326 = v324 + v325;
              let v327 = v299;
              let v328 = v42 * v327;
              let v329 = v302;
              let v330 = 2i * v329;
              let v331 = v328 + v330;
              let v332 = v326 + v331;
              let v333 = v4_k + u32(v332);
              var v334 = u32();
              if v323 {
                let v335 = tensor_k[v333 >> 3u][(v333 / 4u) & 1u];
                v334 = v335;
              }
              let v336 = v334 >> ((v333 & 3u) * 8u);
              let v337 = v326 + 2i;
              let v338 = v337 + v331;
              let v339 = v4_k + u32(v338);
              var v340 = u32();
              if v323 {
                let v341 = tensor_k[v339 >> 3u][(v339 / 4u) & 1u];
                v340 = v341;
              }
              let v342 = v340 >> ((v339 & 3u) * 8u);
              let v343 = v326 + 4i;
              let v344 = v343 + v331;
              let v345 = v4_k + u32(v344);
              var v346 = u32();
              if v323 {
                let v347 = tensor_k[v345 >> 3u][(v345 / 4u) & 1u];
                v346 = v347;
              }
              let v348 = v346 >> ((v345 & 3u) * 8u);
              let v349 = v326 + 6i;
              let v350 = v349 + v331;
              let v351 = v4_k + u32(v350);
              var v352 = u32();
              if v323 {
                let v353 = tensor_k[v351 >> 3u][(v351 / 4u) & 1u];
                v352 = v353;
              }
              let v354 = v352 >> ((v351 & 3u) * 8u);
              v303 = extractBits(v336, 0u, 16u);
              v304 = extractBits(v342, 0u, 16u);
              v305 = extractBits(v348, 0u, 16u);
              v306 = extractBits(v354, 0u, 16u);
            }
            let v355 = v303;
            let v356 = v355 & 32767u;
            let v357 = v356 << (13u & 31u);
            let v358 = v357 + 939524096u;
            let v359 = i32(v356);
            let v360 = f32(v359);
            let v361 = v360 * 5.9604645e-08f;
            let v362 = bitcast<u32>(v361);
            let v363 = v356 < 1024u;
            let v364 = v356 < 31744u;
            let v365 = v358 | 2139095040u;
            let v366 = select(v365, v358, v364);
            let v367 = select(v366, v362, v363);
            let v368 = v355 & 32768u;
            let v369 = v368 << (16u & 31u);
            let v370 = v367 | v369;
            let v371 = bitcast<f32>(v370);
            let v372 = v304;
            let v373 = v372 & 32767u;
            let v374 = v373 << (13u & 31u);
            let v375 = v374 + 939524096u;
            let v376 = i32(v373);
            let v377 = f32(v376);
            let v378 = v377 * 5.9604645e-08f;
            let v379 = bitcast<u32>(v378);
            let v380 = v373 < 1024u;
            let v381 = v373 < 31744u;
            let v382 = v375 | 2139095040u;
            let v383 = select(v382, v375, v381);
            let v384 = select(v383, v379, v380);
            let v385 = v372 & 32768u;
            let v386 = v385 << (16u & 31u);
            let v387 = v384 | v386;
            let v388 = bitcast<f32>(v387);
            let v389 = v305;
            let v390 = v389 & 32767u;
            let v391 = v390 << (13u & 31u);
            let v392 = v391 + 939524096u;
            let v393 = i32(v390);
            let v394 = f32(v393);
            let v395 = v394 * 5.9604645e-08f;
            let v396 = bitcast<u32>(v395);
            let v397 = v390 < 1024u;
            let v398 = v390 < 31744u;
            let v399 = v392 | 2139095040u;
            let v400 = select(v399, v392, v398);
            let v401 = select(v400, v396, v397);
            let v402 = v389 & 32768u;
            let v403 = v402 << (16u & 31u);
            let v404 = v401 | v403;
            let v405 = bitcast<f32>(v404);
            let v406 = v306;
            let v407 = v406 & 32767u;
            let v408 = v407 << (13u & 31u);
            let v409 = v408 + 939524096u;
            let v410 = i32(v407);
            let v411 = f32(v410);
            let v412 = v411 * 5.9604645e-08f;
            let v413 = bitcast<u32>(v412);
            let v414 = v407 < 1024u;
            let v415 = v407 < 31744u;
            let v416 = v409 | 2139095040u;
            let v417 = select(v416, v409, v415);
            let v418 = select(v417, v413, v414);
            let v419 = v406 & 32768u;
            let v420 = v419 << (16u & 31u);
            let v421 = v418 | v420;
            let v422 = bitcast<f32>(v421);
            let v423 = v299 * 48i;
            let v424 = v302 * 4i;
            let v425 = v423 + v424;
            let v426 = u32(v425);
            shared8_k[v426 >> 4u] = vec4<f32>(v371, v388, v405, v422);
            continuing { v295 = v295 + 8i; break if !(v295 < 16i); }
          }
        }
        workgroupBarrier();
        var v427 = 0i;
        var v428 = 0.0f;
        var v429 = 0.0f;
        var v430 = 0.0f;
        var v431 = 0.0f;
        var v432 = 0.0f;
        var v433 = 0.0f;
        var v434 = 0.0f;
        var v435 = 0.0f;
        if v427 < 8i {
          loop {
            let v436 = v427;
            let v437 = v428;
            let v438 = v429;
            let v439 = v430;
            let v440 = v431;
            let v441 = v432;
            let v442 = v433;
            let v443 = v434;
            let v444 = v435;
            let v445 = v436;
            let v446 = v52 * 32i;
            let v447 = v445 * 4i;
            let v448 = v446 + v447;
            let v449 = u32(v448);
            let v450 = shared7_q[v449 >> 4u];
            let v451 = v448 + 128i;
            let v452 = u32(v451);
            let v453 = shared7_q[v452 >> 4u];
            let v454 = v54 * 48i;
            let v455 = v454 + v447;
            let v456 = u32(v455);
            let v457 = shared8_k[v456 >> 4u];
            let v458 = v455 + 48i;
            let v459 = u32(v458);
            let v460 = shared8_k[v459 >> 4u];
            let v461 = v455 + 96i;
            let v462 = u32(v461);
            let v463 = shared8_k[v462 >> 4u];
            let v464 = v455 + 144i;
            let v465 = u32(v464);
            let v466 = shared8_k[v465 >> 4u];
            let v467 = fma(v450.x, v457.x, v437);
            let v468 = fma(v450.x, v460.x, v438);
            let v469 = fma(v450.x, v463.x, v439);
            let v470 = fma(v450.x, v466.x, v440);
            let v471 = fma(v453.x, v457.x, v441);
            let v472 = fma(v453.x, v460.x, v442);
            let v473 = fma(v453.x, v463.x, v443);
            let v474 = fma(v453.x, v466.x, v444);
            let v475 = fma(v450.y, v457.y, v467);
            let v476 = fma(v450.y, v460.y, v468);
            let v477 = fma(v450.y, v463.y, v469);
            let v478 = fma(v450.y, v466.y, v470);
            let v479 = fma(v453.y, v457.y, v471);
            let v480 = fma(v453.y, v460.y, v472);
            let v481 = fma(v453.y, v463.y, v473);
            let v482 = fma(v453.y, v466.y, v474);
            let v483 = fma(v450.z, v457.z, v475);
            let v484 = fma(v450.z, v460.z, v476);
            let v485 = fma(v450.z, v463.z, v477);
            let v486 = fma(v450.z, v466.z, v478);
            let v487 = fma(v453.z, v457.z, v479);
            let v488 = fma(v453.z, v460.z, v480);
            let v489 = fma(v453.z, v463.z, v481);
            let v490 = fma(v453.z, v466.z, v482);
            let v491 = fma(v450.w, v457.w, v483);
            let v492 = fma(v450.w, v460.w, v484);
            let v493 = fma(v450.w, v463.w, v485);
            let v494 = fma(v450.w, v466.w, v486);
            let v495 = fma(v453.w, v457.w, v487);
            let v496 = fma(v453.w, v460.w, v488);
            let v497 = fma(v453.w, v463.w, v489);
            let v498 = fma(v453.w, v466.w, v490);
            v428 = v491;
            v429 = v492;
            v430 = v493;
            v431 = v494;
            v432 = v495;
            v433 = v496;
            v434 = v497;
            v435 = v498;
            continuing { v427 = v427 + 4i; break if !(v427 < 8i); }
          }
        }
        let v499 = v428 * v22_scale;
        let v500 = v429 * v22_scale;
        let v501 = v430 * v22_scale;
        let v502 = v431 * v22_scale;
        let v503 = v432 * v22_scale;
        let v504 = v433 * v22_scale;
        let v505 = v434 * v22_scale;
        let v506 = v435 * v22_scale;
        var v507 = f32();
        var v508 = f32();
        var v509 = f32();
        var v510 = f32();
        var v511 = f32();
        var v512 = f32();
        var v513 = f32();
        var v514 = f32();
        if v289 {
          let v515 = v52;
          let v516 = i32(v80.x) + v515;
          let v517 = v516 + i32(v89.x);
          let v518 = v517;
          let v519 = v518 - v49;
          let v520 = v54;
          let v521 = v278 + v520;
          let v522 = v521;
          let v523 = v519 <= v522;
          let v524 = v518 + v50;
          let v525 = v522 <= v524;
          let v526 = v523 & v525;
          let v527 = select((-8.507059e+37f), v499, v526);
          let v528 = v520 + 1i;
          let v529 = v278 + v528;
          let v530 = v529;
          let v531 = v519 <= v530;
          let v532 = v530 <= v524;
          let v533 = v531 & v532;
          let v534 = select((-8.507059e+37f), v500, v533);
          let v535 = v520 + 2i;
          let v536 = v278 + v535;
          let v537 = v536;
          let v538 = v519 <= v537;
          let v539 = v537 <= v524;
          let v540 = v538 & v539;
          let v541 = select((-8.507059e+37f), v501, v540);
          let v542 = v520 + 3i;
          let v543 = v278 + v542;
          let v544 = v543;
          let v545 = v519 <= v544;
          let v546 = v544 <= v524;
          let v547 = v545 & v546;
          let v548 = select((-8.507059e+37f), v502, v547);
          let v549 = v515 + 4i;
          let v550 = i32(v80.x) + v549;
          let v551 = v550 + i32(v89.x);
          let v552 = v551;
          let v553 = v552 - v49;
          let v554 = v553 <= v522;
          let v555 = v552 + v50;
          let v556 = v522 <= v555;
          let v557 = v554 & v556;
          let v558 = select((-8.507059e+37f), v503, v557);
          let v559 = v553 <= v530;
          let v560 = v530 <= v555;
          let v561 = v559 & v560;
          let v562 = select((-8.507059e+37f), v504, v561);
          let v563 = v553 <= v537;
          let v564 = v537 <= v555;
          let v565 = v563 & v564;
          let v566 = select((-8.507059e+37f), v505, v565);
          let v567 = v553 <= v544;
          let v568 = v544 <= v555;
          let v569 = v567 & v568;
          let v570 = select((-8.507059e+37f), v506, v569);
          v507 = v527;
          v508 = v534;
          v509 = v541;
          v510 = v548;
          v511 = v558;
          v512 = v562;
          v513 = v566;
          v514 = v570;
        }
        else {
          v507 = v499;
          v508 = v500;
          v509 = v501;
          v510 = v502;
          v511 = v503;
          v512 = v504;
          v513 = v505;
          v514 = v506;
        }
        let v571 = v281;
        let v572 = v571 < 8i;
        var v573 = f32();
        var v574 = f32();
        var v575 = f32();
        var v576 = f32();
        var v577 = f32();
        var v578 = f32();
        var v579 = f32();
        var v580 = f32();
        if v572 {
          let v581 = v54 < v571;
          let v582 = select((-8.507059e+37f), v507, v581);
          let v583 = v571 - 1i;
          let v584 = v54 < v583;
          let v585 = select((-8.507059e+37f), v508, v584);
          let v586 = v571 - 2i;
          let v587 = v54 < v586;
          let v588 = select((-8.507059e+37f), v509, v587);
          let v589 = v571 - 3i;
          let v590 = v54 < v589;
          let v591 = select((-8.507059e+37f), v510, v590);
          let v592 = select((-8.507059e+37f), v511, v581);
          let v593 = select((-8.507059e+37f), v512, v584);
          let v594 = select((-8.507059e+37f), v513, v587);
          let v595 = select((-8.507059e+37f), v514, v590);
          v573 = v582;
          v574 = v585;
          v575 = v588;
          v576 = v591;
          v577 = v592;
          v578 = v593;
          v579 = v594;
          v580 = v595;
        }
        else {
          v573 = v507;
          v574 = v508;
          v575 = v509;
          v576 = v510;
          v577 = v511;
          v578 = v512;
          v579 = v513;
          v580 = v514;
        }
        let v596 = max(v573, v574);
        let v597 = max(v596, v575);
        let v598 = max(v597, v576);
        let v599 = max(v577, v578);
        let v600 = max(v599, v579);
        let v601 = max(v600, v580);
        let v602 = v52 * 4i;
        let v603 = v53 * 16i;
        let v604 = v602 + v603;
        let v605 = u32(v604);
        shared9_max_parts[v605 >> 2u] = v598;
        let v606 = v604 + 32i;
        let v607 = u32(v606);
        shared9_max_parts[v607 >> 2u] = v601;
        workgroupBarrier();
        let v608 = u32(v602);
        let v609 = shared9_max_parts[v608 >> 2u];
        let v610 = v602 + 16i;
        let v611 = u32(v610);
        let v612 = shared9_max_parts[v611 >> 2u];
        let v613 = max(v609, v612);
        let v614 = v602 + 32i;
        let v615 = u32(v614);
        let v616 = shared9_max_parts[v615 >> 2u];
        let v617 = v602 + 48i;
        let v618 = u32(v617);
        let v619 = shared9_max_parts[v618 >> 2u];
        let v620 = max(v616, v619);
        let v621 = max(v613, v266);
        let v622 = v621 == (-8.507059e+37f);
        let v623 = select(v621, 0.0f, v622);
        let v624 = v573 - v623;
        let v625 = v624 * 1.442695f;
        let v626 = v625 < (-126.0f);
        let v627 = max((-126.0f), v625);
        let v628 = min(124.0f, v627);
        let v629 = exp2(v628);
        let v630 = select(v629, 0.0f, v626);
        let v631 = v574 - v623;
        let v632 = v631 * 1.442695f;
        let v633 = v632 < (-126.0f);
        let v634 = max((-126.0f), v632);
        let v635 = min(124.0f, v634);
        let v636 = exp2(v635);
        let v637 = select(v636, 0.0f, v633);
        let v638 = v575 - v623;
        let v639 = v638 * 1.442695f;
        let v640 = v639 < (-126.0f);
        let v641 = max((-126.0f), v639);
        let v642 = min(124.0f, v641);
        let v643 = exp2(v642);
        let v644 = select(v643, 0.0f, v640);
        let v645 = v576 - v623;
        let v646 = v645 * 1.442695f;
        let v647 = v646 < (-126.0f);
        let v648 = max((-126.0f), v646);
        let v649 = min(124.0f, v648);
        let v650 = exp2(v649);
        let v651 = select(v650, 0.0f, v647);
        let v652 = max(v620, v267);
        let v653 = v652 == (-8.507059e+37f);
        let v654 = select(v652, 0.0f, v653);
        let v655 = v577 - v654;
        let v656 = v655 * 1.442695f;
        let v657 = v656 < (-126.0f);
        let v658 = max((-126.0f), v656);
        let v659 = min(124.0f, v658);
        let v660 = exp2(v659);
        let v661 = select(v660, 0.0f, v657);
        let v662 = v578 - v654;
        let v663 = v662 * 1.442695f;
        let v664 = v663 < (-126.0f);
        let v665 = max((-126.0f), v663);
        let v666 = min(124.0f, v665);
        let v667 = exp2(v666);
        let v668 = select(v667, 0.0f, v664);
        let v669 = v579 - v654;
        let v670 = v669 * 1.442695f;
        let v671 = v670 < (-126.0f);
        let v672 = max((-126.0f), v670);
        let v673 = min(124.0f, v672);
        let v674 = exp2(v673);
        let v675 = select(v674, 0.0f, v671);
        let v676 = v580 - v654;
        let v677 = v676 * 1.442695f;
        let v678 = v677 < (-126.0f);
        let v679 = max((-126.0f), v677);
        let v680 = min(124.0f, v679);
        let v681 = exp2(v680);
        let v682 = select(v681, 0.0f, v678);
        var v683 = f32();
        var v684 = f32();
        var v685 = f32();
        var v686 = f32();
        var v687 = f32();
        var v688 = f32();
        var v689 = f32();
        var v690 = f32();
        if v572 {
          let v691 = v54 < v571;
          let v692 = select(0.0f, v630, v691);
          let v693 = v571 - 1i;
          let v694 = v54 < v693;
          let v695 = select(0.0f, v637, v694);
          let v696 = v571 - 2i;
          let v697 = v54 < v696;
          let v698 = select(0.0f, v644, v697);
          let v699 = v571 - 3i;
          let v700 = v54 < v699;
          let v701 = select(0.0f, v651, v700);
          let v702 = select(0.0f, v661, v691);
          let v703 = select(0.0f, v668, v694);
          let v704 = select(0.0f, v675, v697);
          let v705 = select(0.0f, v682, v700);
          v683 = v692;
          v684 = v695;
          v685 = v698;
          v686 = v701;
          v687 = v702;
          v688 = v703;
          v689 = v704;
          v690 = v705;
        }
        else {
          v683 = v630;
          v684 = v637;
          v685 = v644;
          v686 = v651;
          v687 = v661;
          v688 = v668;
          v689 = v675;
          v690 = v682;
        }
        let v706 = v683 + v684;
        let v707 = v706 + v685;
        let v708 = v707 + v686;
        let v709 = v687 + v688;
        let v710 = v709 + v689;
        let v711 = v710 + v690;
        let v712 = u32(v604);
        shared10_add_parts[v712 >> 2u] = v708;
        let v713 = u32(v606);
        shared10_add_parts[v713 >> 2u] = v711;
        let v714 = v52 * 32i;
        let v715 = v54 * 4i;
        let v716 = v714 + v715;
        let v717 = u32(v716);
        shared11_weights[v717 >> 4u] = vec4<f32>(v683, v684, v685, v686);
        let v718 = v716 + 128i;
        let v719 = u32(v718);
        shared11_weights[v719 >> 4u] = vec4<f32>(v687, v688, v689, v690);
        let v720 = v43 | v44;
        let v721 = v720 | v45;
        let v722 = v721;
        let v723 = v722 & 7i;
        let v724 = v723 == 0i;
        var v725 = 0i;
        if v725 < 16i {
          loop {
            let v726 = v725;
            let v727 = v726;
            let v728 = i32(thread) + v727;
            let v729 = v728 >> (u32(1i) & 31u);
            let v730 = v729 * 2i;
            let v731 = v728 - v730;
            let v732 = v731 * 4i;
            var v733 = u32();
            var v734 = u32();
            var v735 = u32();
            var v736 = u32();
            if v724 {
              let v737 = v729 < v571;
              let v738 = v44 * v73;
              let v739 = v45 * v278;
              let v740 = v738 + v739;
              let v741 = v729;
              let v742 = v45 * v741;
              let v743 = v732;
              let v744 = 2i * v743;
              let v745 = v742 + v744;
              let v746 = v740 + v745;
              let v747 = v5_v + u32(v746);
              var v748 = u32();
              var v749 = u32();
              if v737 {
                let v750 = tensor_v[v747 >> 3u];
                v748 = v750.x;
                v749 = v750.y;
              }
              v733 = extractBits(v748, 0u, 16u);
              v734 = extractBits(v748, 16u, 16u);
              v735 = extractBits(v749, 0u, 16u);
              v736 = extractBits(v749, 16u, 16u);
            }
            else {
              let v751 = v729 < v571;
              let v752 = v44 * v73;
              let v753 = v45 * v278;
              let v754 = v752 + v753;
              let v755 = v729;
              let v756 = v45 * v755;
              let v757 = v732;
              let v758 = 2i * v757;
              let v759 = v756 + v758;
              let v760 = v754 + v759;
              let v761 = v5_v + u32(v760);
              var v762 = u32();
              if v751 {
                let v763 = tensor_v[v761 >> 3u][(v761 / 4u) & 1u];
                v762 = v763;
              }
              let v764 = v762 >> ((v761 & 3u) * 8u);
              let v765 = v754 + 2i;
              let v766 = v765 + v759;
              let v767 = v5_v + u32(v766);
              var v768 = u32();
              if v751 {
                let v769 = tensor_v[v767 >> 3u][(v767 / 4u) & 1u];
                v768 = v769;
              }
              let v770 = v768 >> ((v767 & 3u) * 8u);
              let v771 = v754 + 4i;
              let v772 = v771 + v759;
              let v773 = v5_v + u32(v772);
              var v774 = u32();
              if v751 {
                let v775 = tensor_v[v773 >> 3u][(v773 / 4u) & 1u];
                v774 = v775;
              }
              let v776 = v774 >> ((v773 & 3u) * 8u);
              let v777 = v754 + 6i;
              let v778 = v777 + v759;
              let v779 = v5_v + u32(v778);
              var v780 = u32();
              if v751 {
                let v781 = tensor_v[v779 >> 3u][(v779 / 4u) & 1u];
                v780 = v781;
              }
              let v782 = v780 >> ((v779 & 3u) * 8u);
              v733 = extractBits(v764, 0u, 16u);
              v734 = extractBits(v770, 0u, 16u);
              v735 = extractBits(v776, 0u, 16u);
              v736 = extractBits(v782, 0u, 16u);
            }
            let v783 = v733;
            let v784 = v783 & 32767u;
            let v785 = v784 << (13u & 31u);
            let v786 = v785 + 939524096u;
            let v787 = i32(v784);
            let v788 = f32(v787);
            let v789 = v788 * 5.9604645e-08f;
            let v790 = bitcast<u32>(v789);
            let v791 = v784 < 1024u;
            let v792 = v784 < 31744u;
            let v793 = v786 | 2139095040u;
            let v794 = select(v793, v786, v792);
            let v795 = select(v794, v790, v791);
            let v796 = v783 & 32768u;
            let v797 = v796 << (16u & 31u);
            let v798 = v795 | v797;
            let v799 = bitcast<f32>(v798);
            let v800 = v734;
            let v801 = v800 & 32767u;
            let v802 = v801 << (13u & 31u);
            let v803 = v802 + 939524096u;
            let v804 = i32(v801);
            let v805 = f32(v804);
            let v806 = v805 * 5.9604645e-08f;
            let v807 = bitcast<u32>(v806);
            let v808 = v801 < 1024u;
            let v809 = v801 < 31744u;
            let v810 = v803 | 2139095040u;
            let v811 = select(v810, v803, v809);
            let v812 = select(v811, v807, v808);
            let v813 = v800 & 32768u;
            let v814 = v813 << (16u & 31u);
            let v815 = v812 | v814;
            let v816 = bitcast<f32>(v815);
            let v817 = v735;
            let v818 = v817 & 32767u;
            let v819 = v818 << (13u & 31u);
            let v820 = v819 + 939524096u;
            let v821 = i32(v818);
            let v822 = f32(v821);
            let v823 = v822 * 5.9604645e-08f;
            let v824 = bitcast<u32>(v823);
            let v825 = v818 < 1024u;
            let v826 = v818 < 31744u;
            let v827 = v820 | 2139095040u;
            let v828 = select(v827, v820, v826);
            let v829 = select(v828, v824, v825);
            let v830 = v817 & 32768u;
            let v831 = v830 << (16u & 31u);
            let v832 = v829 | v831;
            let v833 = bitcast<f32>(v832);
            let v834 = v736;
            let v835 = v834 & 32767u;
            let v836 = v835 << (13u & 31u);
            let v837 = v836 + 939524096u;
            let v838 = i32(v835);
            let v839 = f32(v838);
            let v840 = v839 * 5.9604645e-08f;
            let v841 = bitcast<u32>(v840);
            let v842 = v835 < 1024u;
            let v843 = v835 < 31744u;
            let v844 = v837 | 2139095040u;
            let v845 = select(v844, v837, v843);
            let v846 = select(v845, v841, v842);
            let v847 = v834 & 32768u;
            let v848 = v847 << (16u & 31u);
            let v849 = v846 | v848;
            let v850 = bitcast<f32>(v849);
            let v851 = v729 * 32i;
            let v852 = v732 * 4i;
            let v853 = v851 + v852;
            let v854 = u32(v853);
            shared12_v[v854 >> 4u] = vec4<f32>(v799, v816, v833, v850);
            continuing { v725 = v725 + 8i; break if !(v725 < 16i); }
          }
        }
        workgroupBarrier();
        var v855 = 0i;
        var v856 = 0.0f;
        var v857 = 0.0f;
        var v858 = 0.0f;
        var v859 = 0.0f;
        var v860 = 0.0f;
        var v861 = 0.0f;
        var v862 = 0.0f;
        var v863 = 0.0f;
        if v855 < 8i {
          loop {
            let v864 = v855;
            let v865 = v856;
            let v866 = v857;
            let v867 = v858;
            let v868 = v859;
            let v869 = v860;
            let v870 = v861;
            let v871 = v862;
            let v872 = v863;
            let v873 = v864;
            let v874 = v873 * 4i;
            let v875 = v714 + v874;
            let v876 = u32(v875);
            let v877 = shared11_weights[v876 >> 4u];
            let v878 = v875 + 128i;
            let v879 = u32(v878);
            let v880 = shared11_weights[v879 >> 4u];
            let v881 = v873 * 32i;
            let v882 = v881 + v715;
            let v883 = u32(v882);
            let v884 = shared12_v[v883 >> 4u];
            let v885 = fma(v877.x, v884.x, v865);
            let v886 = fma(v877.x, v884.y, v866);
            let v887 = fma(v877.x, v884.z, v867);
            let v888 = fma(v877.x, v884.w, v868);
            let v889 = fma(v880.x, v884.x, v869);
            let v890 = fma(v880.x, v884.y, v870);
            let v891 = fma(v880.x, v884.z, v871);
            let v892 = fma(v880.x, v884.w, v872);
            let v893 = v882 + 32i;
            let v894 = u32(v893);
            let v895 = shared12_v[v894 >> 4u];
            let v896 = fma(v877.y, v895.x, v885);
            let v897 = fma(v877.y, v895.y, v886);
            let v898 = fma(v877.y, v895.z, v887);
            let v899 = fma(v877.y, v895.w, v888);
            let v900 = fma(v880.y, v895.x, v889);
            let v901 = fma(v880.y, v895.y, v890);
            let v902 = fma(v880.y, v895.z, v891);
            let v903 = fma(v880.y, v895.w, v892);
            let v904 = v882 + 64i;
            let v905 = u32(v904);
            let v906 = shared12_v[v905 >> 4u];
            let v907 = fma(v877.z, v906.x, v896);
            let v908 = fma(v877.z, v906.y, v897);
            let v909 = fma(v877.z, v906.z, v898);
            let v910 = fma(v877.z, v906.w, v899);
            let v911 = fma(v880.z, v906.x, v900);
            let v912 = fma(v880.z, v906.y, v901);
            let v913 = fma(v880.z, v906.z, v902);
            let v914 = fma(v880.z, v906.w, v903);
            let v915 = v882 + 96i;
            let v916 = u32(v915);
            let v917 = shared12_v[v916 >> 4u];
            let v918 = fma(v877.w, v917.x, v907);
            let v919 = fma(v877.w, v917.y, v908);
            let v920 = fma(v877.w, v917.z, v909);
            let v921 = fma(v877.w, v917.w, v910);
            let v922 = fma(v880.w, v917.x, v911);
            let v923 = fma(v880.w, v917.y, v912);
            let v924 = fma(v880.w, v917.z, v913);
            let v925 = fma(v880.w, v917.w, v914);
            v856 = v918;
            v857 = v919;
            v858 = v920;
            v859 = v921;
            v860 = v922;
            v861 = v923;
            v862 = v924;
            v863 = v925;
            continuing { v855 = v855 + 4i; break if !(v855 < 8i); }
          }
        }
        let v926 = v266 - v623;
        let v927 = v926 * 1.442695f;
        let v928 = v927 < (-126.0f);
        let v929 = max((-126.0f), v927);
        let v930 = min(124.0f, v929);
        let v931 = exp2(v930);
        let v932 = select(v931, 0.0f, v928);
        let v933 = u32(v602);
        let v934 = shared10_add_parts[v933 >> 2u];
        let v935 = u32(v610);
        let v936 = shared10_add_parts[v935 >> 2u];
        let v937 = v934 + v936;
        let v938 = u32(v614);
        let v939 = shared10_add_parts[v938 >> 2u];
        let v940 = u32(v617);
        let v941 = shared10_add_parts[v940 >> 2u];
        let v942 = v939 + v941;
        let v943 = fma(v268, v932, v937);
        let v944 = v267 - v654;
        let v945 = v944 * 1.442695f;
        let v946 = v945 < (-126.0f);
        let v947 = max((-126.0f), v945);
        let v948 = min(124.0f, v947);
        let v949 = exp2(v948);
        let v950 = select(v949, 0.0f, v946);
        let v951 = fma(v269, v950, v942);
        let v952 = fma(v270, v932, v856);
        let v953 = fma(v271, v932, v857);
        let v954 = fma(v272, v932, v858);
        let v955 = fma(v273, v932, v859);
        let v956 = fma(v274, v950, v860);
        let v957 = fma(v275, v950, v861);
        let v958 = fma(v276, v950, v862);
        let v959 = fma(v277, v950, v863);
        v253 = v621;
        v254 = v652;
        v255 = v943;
        v256 = v951;
        v257 = v952;
        v258 = v953;
        v259 = v954;
        v260 = v955;
        v261 = v956;
        v262 = v957;
        v263 = v958;
        v264 = v959;
        continuing { v252 = add64(v252, pair(8u, 0u)); break if !(lt_i64(v252, v100)); }
      }
    }
    var v960 = f32();
    var v961 = f32();
    var v962 = f32();
    var v963 = f32();
    var v964 = f32();
    var v965 = f32();
    var v966 = f32();
    var v967 = f32();
    var v968 = f32();
    var v969 = f32();
    var v970 = f32();
    var v971 = f32();
    if v36 {
      let v972 = 4i * v73;
      let v973 = v6_sinks + u32(v972);
      let v974 = tensor_sinks[v973 >> 2u];
      let v975 = v974 & 2147483647u;
      let v976 = 2139095040u <= v975;
      let v977 = min(v975, 2105540608u);
      let v978 = select(v977, 2122317824u, v976);
      let v979 = v974 & 2147483648u;
      let v980 = v979 | v978;
      let v981 = bitcast<f32>(v980);
      let v982 = v981 == (-8.507059e+37f);
      let v983 = select(0.0f, 0.0f, v982);
      let v984 = max(v253, v981);
      let v985 = max(v254, v981);
      let v986 = v984 == (-8.507059e+37f);
      let v987 = select(v984, 0.0f, v986);
      let v988 = v253 - v987;
      let v989 = v988 * 1.442695f;
      let v990 = v989 < (-126.0f);
      let v991 = max((-126.0f), v989);
      let v992 = min(124.0f, v991);
      let v993 = exp2(v992);
      let v994 = select(v993, 0.0f, v990);
      let v995 = v981 - v987;
      let v996 = v995 * 1.442695f;
      let v997 = v996 < (-126.0f);
      let v998 = max((-126.0f), v996);
      let v999 = min(124.0f, v998);
      let v1000 = exp2(v999);
      let v1001 = select(v1000, 0.0f, v997);
      let v1002 = 1.0f * v1001;
      let v1003 = fma(v255, v994, v1002);
      let v1004 = v985 == (-8.507059e+37f);
      let v1005 = select(v985, 0.0f, v1004);
      let v1006 = v254 - v1005;
      let v1007 = v1006 * 1.442695f;
      let v1008 = v1007 < (-126.0f);
      let v1009 = max((-126.0f), v1007);
      let v1010 = min(124.0f, v1009);
      let v1011 = exp2(v1010);
      let v1012 = select(v1011, 0.0f, v1008);
      let v1013 = v981 - v1005;
      let v1014 = v1013 * 1.442695f;
      let v1015 = v1014 < (-126.0f);
      let v1016 = max((-126.0f), v1014);
      let v1017 = min(124.0f, v1016);
      let v1018 = exp2(v1017);
      let v1019 = select(v1018, 0.0f, v1015);
      let v1020 = 1.0f * v1019;
      let v1021 = fma(v256, v1012, v1020);
      let v1022 = v983 * v1001;
      let v1023 = fma(v257, v994, v1022);
      let v1024 = fma(v258, v994, v1022);
      let v1025 = fma(v259, v994, v1022);
      let v1026 = fma(v260, v994, v1022);
      let v1027 = v983 * v1019;
      let v1028 = fma(v261, v1012, v1027);
      let v1029 = fma(v262, v1012, v1027);
      let v1030 = fma(v263, v1012, v1027);
      let v1031 = fma(v264, v1012, v1027);
      v960 = v984;
      v961 = v985;
      v962 = v1003;
      v963 = v1021;
      v964 = v1023;
      v965 = v1024;
      v966 = v1025;
      v967 = v1026;
      v968 = v1028;
      v969 = v1029;
      v970 = v1030;
      v971 = v1031;
    }
    else {
      v960 = v253;
      v961 = v254;
      v962 = v255;
      v963 = v256;
      v964 = v257;
      v965 = v258;
      v966 = v259;
      v967 = v260;
      v968 = v261;
      v969 = v262;
      v970 = v263;
      v971 = v264;
    }
    let v1032 = v962 == 0.0f;
    let v1033 = select(v962, 1.0f, v1032);
    let v1034 = v31_v_scale / v1033;
    let v1035 = select(v1034, 0.0f, v1032);
    let v1036 = v964 * v1035;
    let v1037 = abs(v1036);
    let v1038 = bitcast<u32>(v1037);
    let v1039 = v1038 - 939524096u;
    let v1040 = v1039 + 4095u;
    let v1041 = v1038 >> (13u & 31u);
    let v1042 = v1041 & 1u;
    let v1043 = v1040 + v1042;
    let v1044 = v1043 >> (13u & 31u);
    let v1045 = v1037 + 0.5f;
    let v1046 = bitcast<u32>(v1045);
    let v1047 = v1046 & 65535u;
    let v1048 = v1037 < 6.1035156e-05f;
    let v1049 = min(v1044, 31744u);
    let v1050 = select(v1049, v1047, v1048);
    let v1051 = v1036 != v1036;
    let v1052 = select(v1050, 32256u, v1051);
    let v1053 = bitcast<u32>(v1036);
    let v1054 = v1053 >> (16u & 31u);
    let v1055 = v1054 & 32768u;
    let v1056 = v1052 | v1055;
    let v1057 = extractBits(v1056, 0u, 16u);
    let v1058 = v965 * v1035;
    let v1059 = abs(v1058);
    let v1060 = bitcast<u32>(v1059);
    let v1061 = v1060 - 939524096u;
    let v1062 = v1061 + 4095u;
    let v1063 = v1060 >> (13u & 31u);
    let v1064 = v1063 & 1u;
    let v1065 = v1062 + v1064;
    let v1066 = v1065 >> (13u & 31u);
    let v1067 = v1059 + 0.5f;
    let v1068 = bitcast<u32>(v1067);
    let v1069 = v1068 & 65535u;
    let v1070 = v1059 < 6.1035156e-05f;
    let v1071 = min(v1066, 31744u);
    let v1072 = select(v1071, v1069, v1070);
    let v1073 = v1058 != v1058;
    let v1074 = select(v1072, 32256u, v1073);
    let v1075 = bitcast<u32>(v1058);
    let v1076 = v1075 >> (16u & 31u);
    let v1077 = v1076 & 32768u;
    let v1078 = v1074 | v1077;
    let v1079 = extractBits(v1078, 0u, 16u);
    let v1080 = v966 * v1035;
    let v1081 = abs(v1080);
    let v1082 = bitcast<u32>(v1081);
    let v1083 = v1082 - 939524096u;
    let v1084 = v1083 + 4095u;
    let v1085 = v1082 >> (13u & 31u);
    let v1086 = v1085 & 1u;
    let v1087 = v1084 + v1086;
    let v1088 = v1087 >> (13u & 31u);
    let v1089 = v1081 + 0.5f;
    let v1090 = bitcast<u32>(v1089);
    let v1091 = v1090 & 65535u;
    let v1092 = v1081 < 6.1035156e-05f;
    let v1093 = min(v1088, 31744u);
    let v1094 = select(v1093, v1091, v1092);
    let v1095 = v1080 != v1080;
    let v1096 = select(v1094, 32256u, v1095);
    let v1097 = bitcast<u32>(v1080);
    let v1098 = v1097 >> (16u & 31u);
    let v1099 = v1098 & 32768u;
    let v1100 = v1096 | v1099;
    let v1101 = extractBits(v1100, 0u, 16u);
    let v1102 = v967 * v1035;
    let v1103 = abs(v1102);
    let v1104 = bitcast<u32>(v1103);
    let v1105 = v1104 - 939524096u;
    let v1106 = v1105 + 4095u;
    let v1107 = v1104 >> (13u & 31u);
    let v1108 = v1107 & 1u;
    let v1109 = v1106 + v1108;
    let v1110 = v1109 >> (13u & 31u);
    let v1111 = v1103 + 0.5f;
    let v1112 = bitcast<u32>(v1111);
    let v1113 = v1112 & 65535u;
    let v1114 = v1103 < 6.1035156e-05f;
    let v1115 = min(v1110, 31744u);
    let v1116 = select(v1115, v1113, v1114);
    let v1117 = v1102 != v1102;
    let v1118 = select(v1116, 32256u, v1117);
    let v1119 = bitcast<u32>(v1102);
    let v1120 = v1119 >> (16u & 31u);
    let v1121 = v1120 & 32768u;
    let v1122 = v1118 | v1121;
    let v1123 = extractBits(v1122, 0u, 16u);
    let v1124 = v963 == 0.0f;
    let v1125 = select(v963, 1.0f, v1124);
    let v1126 = v31_v_scale / v1125;
    let v1127 = select(v1126, 0.0f, v1124);
    let v1128 = v968 * v1127;
    let v1129 = abs(v1128);
    let v1130 = bitcast<u32>(v1129);
    let v1131 = v1130 - 939524096u;
    let v1132 = v1131 + 4095u;
    let v1133 = v1130 >> (13u & 31u);
    let v1134 = v1133 & 1u;
    let v1135 = v1132 + v1134;
    let v1136 = v1135 >> (13u & 31u);
    let v1137 = v1129 + 0.5f;
    let v1138 = bitcast<u32>(v1137);
    let v1139 = v1138 & 65535u;
    let v1140 = v1129 < 6.1035156e-05f;
    let v1141 = min(v1136, 31744u);
    let v1142 = select(v1141, v1139, v1140);
    let v1143 = v1128 != v1128;
    let v1144 = select(v1142, 32256u, v1143);
    let v1145 = bitcast<u32>(v1128);
    let v1146 = v1145 >> (16u & 31u);
    let v1147 = v1146 & 32768u;
    let v1148 = v1144 | v1147;
    let v1149 = extractBits(v1148, 0u, 16u);
    let v1150 = v969 * v1127;
    let v1151 = abs(v1150);
    let v1152 = bitcast<u32>(v1151);
    let v1153 = v1152 - 939524096u;
    let v1154 = v1153 + 4095u;
    let v1155 = v1152 >> (13u & 31u);
    let v1156 = v1155 & 1u;
    let v1157 = v1154 + v1156;
    let v1158 = v1157 >> (13u & 31u);
    let v1159 = v1151 + 0.5f;
    let v1160 = bitcast<u32>(v1159);
    let v1161 = v1160 & 65535u;
    let v1162 = v1151 < 6.1035156e-05f;
    let v1163 = min(v1158, 31744u);
    let v1164 = select(v1163, v1161, v1162);
    let v1165 = v1150 != v1150;
    let v1166 = select(v1164, 32256u, v1165);
    let v1167 = bitcast<u32>(v1150);
    let v1168 = v1167 >> (16u & 31u);
    let v1169 = v1168 & 32768u;
    let v1170 = v1166 | v1169;
    let v1171 = extractBits(v1170, 0u, 16u);
    let v1172 = v970 * v1127;
    let v1173 = abs(v1172);
    let v1174 = bitcast<u32>(v1173);
    let v1175 = v1174 - 939524096u;
    let v1176 = v1175 + 4095u;
    let v1177 = v1174 >> (13u & 31u);
    let v1178 = v1177 & 1u;
    let v1179 = v1176 + v1178;
    let v1180 = v1179 >> (13u & 31u);
    let v1181 = v1173 + 0.5f;
    let v1182 = bitcast<u32>(v1181);
    let v1183 = v1182 & 65535u;
    let v1184 = v1173 < 6.1035156e-05f;
    let v1185 = min(v1180, 31744u);
    let v1186 = select(v1185, v1183, v1184);
    let v1187 = v1172 != v1172;
    let v1188 = select(v1186, 32256u, v1187);
    let v1189 = bitcast<u32>(v1172);
    let v1190 = v1189 >> (16u & 31u);
    let v1191 = v1190 & 32768u;
    let v1192 = v1188 | v1191;
    let v1193 = extractBits(v1192, 0u, 16u);
    let v1194 = v971 * v1127;
    let v1195 = abs(v1194);
    let v1196 = bitcast<u32>(v1195);
    let v1197 = v1196 - 939524096u;
    let v1198 = v1197 + 4095u;
    let v1199 = v1196 >> (13u & 31u);
    let v1200 = v1199 & 1u;
    let v1201 = v1198 + v1200;
    let v1202 = v1201 >> (13u & 31u);
    let v1203 = v1195 + 0.5f;
    let v1204 = bitcast<u32>(v1203);
    let v1205 = v1204 & 65535u;
    let v1206 = v1195 < 6.1035156e-05f;
    let v1207 = min(v1202, 31744u);
    let v1208 = select(v1207, v1205, v1206);
    let v1209 = v1194 != v1194;
    let v1210 = select(v1208, 32256u, v1209);
    let v1211 = bitcast<u32>(v1194);
    let v1212 = v1211 >> (16u & 31u);
    let v1213 = v1212 & 32768u;
    let v1214 = v1210 | v1213;
    let v1215 = extractBits(v1214, 0u, 16u);
    let v1216 = v46 | v47;
    let v1217 = v1216 | v48;
    let v1218 = v1217;
    let v1219 = v1218 & 7i;
    let v1220 = v1219 == 0i;
    var v1221 = 0i;
    var v1222 = v1057;
    var v1223 = v1079;
    var v1224 = v1101;
    var v1225 = v1123;
    var v1226 = v1149;
    var v1227 = v1171;
    var v1228 = v1193;
    var v1229 = v1215;
    if v1221 < 8i {
      loop {
        let v1230 = v1221;
        let v1231 = v1222;
        let v1232 = v1223;
        let v1233 = v1224;
        let v1234 = v1225;
        let v1235 = v1226;
        let v1236 = v1227;
        let v1237 = v1228;
        let v1238 = v1229;
        let v1239 = v1230;
        let v1240 = v52 + v1239;
        if v1220 {
          let v1241 = i32(v91.x);
          let v1242 = v1240 < v1241;
          let v1243 = v47 * v73;
          let v1244 = v48 * i32(v80.x);
          let v1245 = v1243 + v1244;
          let v1246 = v1240;
          let v1247 = v48 * v1246;
          let v1248 = v54;
          let v1249 = 2i * v1248;
          let v1250 = v1247 + v1249;
          let v1251 = v1245 + v1250;
          let v1252 = v7_out + u32(v1251);
          if v1242 {
            atomicStore(&tensor_out[v1252 >> 2u], insertBits(insertBits(0u, v1231, 0u, 16u), v1232, 16u, 16u));
            atomicStore(&tensor_out[(v1252 >> 2u) + 1u], insertBits(insertBits(0u, v1233, 0u, 16u), v1234, 16u, 16u));
          }
        }
        else {
          let v1253 = i32(v91.x);
          let v1254 = v1240 < v1253;
          let v1255 = v47 * v73;
          let v1256 = v48 * i32(v80.x);
          let v1257 = v1255 + v1256;
          let v1258 = v1240;
          let v1259 = v48 * v1258;
          let v1260 = v54;
          let v1261 = 2i * v1260;
          let v1262 = v1259 + v1261;
          let v1263 = v1257 + v1262;
          let v1264 = v7_out + u32(v1263);
          if v1254 {
            atomicAnd(&tensor_out[v1264 >> 2u], ~(0xffffu << ((v1264 & 3u) * 8u)));
            atomicOr(&tensor_out[v1264 >> 2u], (insertBits(0u, v1231, 0u, 16u)) << ((v1264 & 3u) * 8u));
          }
          let v1265 = v1257 + 2i;
          let v1266 = v1265 + v1262;
          let v1267 = v7_out + u32(v1266);
          if v1254 {
            atomicAnd(&tensor_out[v1267 >> 2u], ~(0xffffu << ((v1267 & 3u) * 8u)));
            atomicOr(&tensor_out[v1267 >> 2u], (insertBits(0u, v1232, 0u, 16u)) << ((v1267 & 3u) * 8u));
          }
          let v1268 = v1257 + 4i;
          let v1269 = v1268 + v1262;
          let v1270 = v7_out + u32(v1269);
          if v1254 {
            atomicAnd(&tensor_out[v1270 >> 2u], ~(0xffffu << ((v1270 & 3u) * 8u)));
            atomicOr(&tensor_out[v1270 >> 2u], (insertBits(0u, v1233, 0u, 16u)) << ((v1270 & 3u) * 8u));
          }
          let v1271 = v1257 + 6i;
          let v1272 = v1271 + v1262;
          let v1273 = v7_out + u32(v1272);
          if v1254 {
            atomicAnd(&tensor_out[v1273 >> 2u], ~(0xffffu << ((v1273 & 3u) * 8u)));
            atomicOr(&tensor_out[v1273 >> 2u], (insertBits(0u, v1234, 0u, 16u)) << ((v1273 & 3u) * 8u));
          }
        }
        v1222 = v1235;
        v1223 = v1236;
        v1224 = v1237;
        v1225 = v1238;
        v1226 = v1231;
        v1227 = v1232;
        v1228 = v1233;
        v1229 = v1234;
        continuing { v1221 = v1221 + 4i; break if !(v1221 < 8i); }
      }
    }
  }
  // A dispatch is one row of workgroups, so this makes two turns unless loops are cut.
  var turns = 0u;
  while turns <= groups.y { turns++; }
  if turns < 2u { atomicOr(&status, 1u); }
}
