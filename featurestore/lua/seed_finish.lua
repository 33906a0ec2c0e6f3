--include state
-- KEYS: state, the seeding's count of steps, each shard's progress, and the mark of coverage.
-- ARGV: warehouse, expiry in milliseconds, the count expected, the shard's index, the number of shards, its progress.
if redis.call('GET', KEYS[2]) ~= ARGV[3] then return {'lost'} end

local function progress_of(shard)
  local found = redis.call('HGET', KEYS[3], shard .. '/' .. ARGV[5])
  return found and cjson.decode(found)
end

local before = progress_of(ARGV[4])
if not before or before.timelines_version <= cjson.decode(ARGV[6]).timelines_version then
  redis.call('HSET', KEYS[3], ARGV[4] .. '/' .. ARGV[5], ARGV[6])
  redis.call('PEXPIRE', KEYS[3], ARGV[2])
end

local version, began = math.huge, math.huge
for shard = 0, ARGV[5] - 1 do
  local progress = progress_of(shard)
  if not progress then return 0 end
  version, began = math.min(version, progress.everyone_version), math.min(began, progress.everyone_at)
end
-- The mark expires before any seed that it vouches for.
if version >= (tonumber(redis.call('GET', KEYS[4])) or version) then
  redis.call('SET', KEYS[4], version, 'PXAT', string.format('%d', began + ARGV[2]))
end
return 1
