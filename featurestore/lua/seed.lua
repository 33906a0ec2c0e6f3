--include state
--include seed_header
-- KEYS: state, the seeding's count of steps, then each user's seed and live events.
-- ARGV: warehouse, expiry in milliseconds, step, then each user's new seed. Returns how many were written.
local steps = tonumber(redis.call('GET', KEYS[2]))
if not steps or steps < ARGV[3] - 1 then return {'lost'} end
redis.call('SET', KEYS[2], ARGV[3], 'KEEPTTL')

local written = 0
for user = 1, #ARGV - 3 do
  local key, live, new = KEYS[2 * user + 1], KEYS[2 * user + 2], ARGV[user + 3]
  local _, timelines, oldest = seed_header(new)
  local format, old_timelines = seed_header(redis.call('GETRANGE', key, 0, SEED_HEADER - 1))
  if format and format > 1 then return {'newer'} end
  if format and old_timelines > timelines then
    redis.call('PEXPIRE', key, ARGV[2])
  elseif oldest > (tonumber(redis.call('ZSCORE', live, 'erased')) or 0) then
    redis.call('SET', key, new, 'PX', ARGV[2])
    written = written + 1
  end
end
return written
