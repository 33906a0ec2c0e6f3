--include state
--include seed_header
-- KEYS: state, the terms for live events, then each user's seed and live events.
-- ARGV: warehouse, expiry in milliseconds, then the time of each user's erasure.
for user = 1, #ARGV - 2 do
  local seed, live, erased_at = KEYS[2 * user + 1], KEYS[2 * user + 2], ARGV[user + 2]
  if redis.call('EXISTS', KEYS[2], seed, live) > 0 then
    local _, _, oldest = seed_header(redis.call('GETRANGE', seed, 0, SEED_HEADER - 1))
    if (oldest or 0) <= tonumber(erased_at) then redis.call('UNLINK', seed) end
    if (tonumber(redis.call('ZSCORE', live, 'erased')) or 0) < tonumber(erased_at) then
      redis.call('ZREMRANGEBYSCORE', live, '-inf', erased_at)
      redis.call('ZADD', live, erased_at, 'erased')
      redis.call('PEXPIRE', live, ARGV[2])
    end
  end
end
return 1
